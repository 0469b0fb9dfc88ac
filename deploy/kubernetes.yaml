# Three nodes, on IPv4 or IPv6, from the image of deploy/Dockerfile. Set PUBLIC_NAME below. Each pod waits until it is
# told to found the cluster, or has a token:
#
#   kubectl create namespace tidings && kubectl config set-context --current --namespace tidings
#   kubectl apply -f deploy/kubernetes.yaml
#   kubectl wait --for=jsonpath='{.status.phase}'=Running pod/tidings-0
#   (umask 077 && set -o noclobber && kubectl exec tidings-0 -- /etc/tidings/node found > root-key.pem)
#   kubectl wait --for=condition=ready pod/tidings-0
#   invite() { kubectl exec tidings-0 -- tidings cluster invite; }
#   kubectl create secret generic tidings-join --from-file=tidings-1=<(invite) --from-file=tidings-2=<(invite)
#
# Keep root-key.pem outside the cluster. Keep the secret too: while it exists, `found` refuses.
# If a pod loses its volume, run `tidings cluster remove POD` in another pod, and put a new token in the secret under
# the pod's name. That holds for tidings-0 too. deploy/prometheus.yml scrapes the pods.
apiVersion: v1
kind: ConfigMap
metadata: { name: tidings }
data:
  node: |
    #!/bin/bash
    # `node serve` runs the pod's node. `node found` founds the cluster, and prints its root key.
    set -euo pipefail
    dir=/var/lib/tidings/node tokens=/var/lib/tidings-join any=0.0.0.0
    [[ $POD_IP != *:* ]] || any='[::]'
    flags=(
      --dir "$dir" --name "$POD_NAME" --log-format json
      --listen "$any:7400" --advertise "$POD_NAME.tidings-nodes.$NAMESPACE.svc.cluster.local:7400"
      --mqtt-tls "$any:8883" --https "$any:7443"
      --allow-host "$PUBLIC_NAME,tidings,tidings.$NAMESPACE.svc,tidings.$NAMESPACE.svc.cluster.local"
    )
    refuse() { echo "$1" >&2; exit 2; }
    case ${1:-} in
      found)
        [[ $POD_NAME == tidings-0 ]] || refuse "only tidings-0 founds the cluster"
        [[ -z $(ls "$tokens") ]] || refuse "the cluster is founded already; put a token for $POD_NAME in tidings-join"
        # /tmp is in memory, so the root key never touches the volume.
        scratch=$(mktemp -d)
        trap 'rm -r "$scratch"' EXIT
        flock /var/lib/tidings tidings init "${flags[@]}" --root-key "$scratch/root-key.pem" >&2
        cat "$scratch/root-key.pem"
        ;;
      serve)
        trap 'exit 0' TERM
        can_start() { [[ -e $dir/node.toml || -e $tokens/$POD_NAME ]]; }
        can_start || echo "waiting for the cluster to be founded here, or for a token in tidings-join" >&2
        until can_start; do sleep 1; done
        # This waits for `found` to finish.
        flock /var/lib/tidings true
        [[ ! -e $tokens/$POD_NAME ]] || flags+=(--join-file "$tokens/$POD_NAME")
        exec tidings serve "${flags[@]}"
        ;;
      *) refuse "usage: node serve|found" ;;
    esac
---
# Gives each pod a name that follows its address. No node is ready until it has found another, so the names of unready
# pods must resolve too.
apiVersion: v1
kind: Service
metadata: { name: tidings-nodes }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: tidings }
  ports: [{ name: native-udp, port: 7400, protocol: UDP }, { name: native-tcp, port: 7400 }]
---
# Leads to any node that is ready: for MQTT and HTTP clients, and for every client outside Kubernetes. It carries only
# TCP, which every load balancer can. A library client outside cannot resolve the pods' names, so its context needs:
#
#   addresses = ["tidings.example.org:7400"]
#   fixed-addresses = true
#
# To keep the cluster private, delete the line `type`.
apiVersion: v1
kind: Service
metadata: { name: tidings }
spec:
  type: LoadBalancer
  selector: { app: tidings }
  ports: [{ name: native-tcp, port: 7400 }, { name: mqtt-tls, port: 8883 }, { name: https, port: 7443 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: tidings }
spec:
  selector: { matchLabels: { app: tidings } }
  maxUnavailable: 1
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: tidings }
spec:
  serviceName: tidings-nodes
  replicas: 3
  # After a power cut, no node is ready until a second is up.
  podManagementPolicy: Parallel
  minReadySeconds: 30
  selector: { matchLabels: { app: tidings } }
  template:
    metadata: { labels: { app: tidings } }
    spec:
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, fsGroup: 7400, fsGroupChangePolicy: OnRootMismatch }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - { topologyKey: kubernetes.io/hostname, labelSelector: { matchLabels: { app: tidings } } }
      containers:
        - name: tidings
          image: tidings:latest
          imagePullPolicy: IfNotPresent
          command: [/etc/tidings/node, serve]
          env:
            # The name of the load balancer. The nodes' certificates carry it.
            - { name: PUBLIC_NAME, value: tidings.example.org }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
          ports:
            - { name: native-udp, containerPort: 7400, protocol: UDP }
            - { name: native-tcp, containerPort: 7400 }
            - { name: mqtt-tls, containerPort: 8883 }
            - { name: https, containerPort: 7443 }
          readinessProbe: { httpGet: { path: /ready, port: https, scheme: HTTPS }, periodSeconds: 2 }
          # A quarter of the memory limit is the node's budget for clients.
          resources: { requests: { cpu: "1", memory: 1Gi }, limits: { memory: 2Gi } }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/tidings }
            - { name: join, mountPath: /var/lib/tidings-join, readOnly: true }
            - { name: script, mountPath: /etc/tidings, readOnly: true }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: script, configMap: { name: tidings, defaultMode: 0555 } }
        - { name: scratch, emptyDir: { medium: Memory, sizeLimit: 16Mi } }
        - { name: join, secret: { secretName: tidings-join, optional: true, defaultMode: 0440 } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 20Gi } } }
