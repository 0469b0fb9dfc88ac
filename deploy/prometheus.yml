# Scrapes the pods of kubernetes.yaml. Each is asked by its own name, which its certificate carries, so TLS is checked
# in full. Put alerts.yml beside this file, and a folder `tidings` that is made like this:
#
#   tidings user add prometheus --role monitor
#   tidings user certificate prometheus --pem tidings
rule_files: [alerts.yml]
scrape_configs:
  - job_name: tidings
    scrape_interval: 5s
    scheme: https
    tls_config: { ca_file: tidings/authority.pem, cert_file: tidings/certificate.pem, key_file: tidings/key.pem }
    static_configs:
      - targets:
          - tidings-0.tidings-nodes.tidings.svc.cluster.local:7443
          - tidings-1.tidings-nodes.tidings.svc.cluster.local:7443
          - tidings-2.tidings-nodes.tidings.svc.cluster.local:7443
