# Three nodes on one machine. They know each other by name, so their addresses may change.
#
#   docker compose -f deploy/compose.yaml build
#   (umask 077 && set -o noclobber && docker compose -f deploy/compose.yaml run --rm -T init > root-key.pem)
#   docker compose -f deploy/compose.yaml up --detach
#   docker compose -f deploy/compose.yaml exec n1 tidings cluster health --wait 1m
#
# Run `init` only once: it founds the cluster, and prints the root key for you to keep.
# A library client on the machine itself cannot resolve the nodes' names, so its context needs:
#
#   addresses = ["127.0.0.1:7400", "127.0.0.1:7401", "127.0.0.1:7402"]
#   fixed-addresses = true
name: tidings

x-node: &node
  image: tidings
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck: { test: [CMD, tidings, cluster, status], interval: 5s, start_period: 30s }

services:
  n1:
    <<: *node
    command: >-
      serve --dir /var/lib/tidings/node --name n1 --listen 0.0.0.0:7400 --advertise n1:7400
      --mqtt-tls 0.0.0.0:8883 --https 0.0.0.0:7443
    ports: ["127.0.0.1:7400:7400/udp", "127.0.0.1:7400:7400/tcp", "127.0.0.1:8883:8883", "127.0.0.1:7443:7443"]
    volumes: ["n1:/var/lib/tidings"]
    build: { context: .., dockerfile: deploy/Dockerfile }
  n2:
    <<: *node
    command: >-
      serve --dir /var/lib/tidings/node --name n2 --listen 0.0.0.0:7400 --advertise n2:7400
      --mqtt-tls 0.0.0.0:8883 --https 0.0.0.0:7443 --join-file /var/lib/tidings-join/n2
    ports: ["127.0.0.1:7401:7400/udp", "127.0.0.1:7401:7400/tcp", "127.0.0.1:8884:8883", "127.0.0.1:7444:7443"]
    volumes: ["n2:/var/lib/tidings", "join:/var/lib/tidings-join:ro"]
    depends_on: { invite: { condition: service_completed_successfully } }
  n3:
    <<: *node
    command: >-
      serve --dir /var/lib/tidings/node --name n3 --listen 0.0.0.0:7400 --advertise n3:7400
      --mqtt-tls 0.0.0.0:8883 --https 0.0.0.0:7443 --join-file /var/lib/tidings-join/n3
    ports: ["127.0.0.1:7402:7400/udp", "127.0.0.1:7402:7400/tcp", "127.0.0.1:8885:8883", "127.0.0.1:7445:7443"]
    volumes: ["n3:/var/lib/tidings", "join:/var/lib/tidings-join:ro"]
    depends_on: { invite: { condition: service_completed_successfully } }

  # Its profile keeps it out of `up`, so that an n1 which has lost its volume never founds a second cluster.
  init:
    image: tidings
    pull_policy: never
    profiles: [init]
    entrypoint: [sh, -ec]
    command:
      - >-
        tidings init --dir /var/lib/tidings/node --name n1 --listen 0.0.0.0:7400 --advertise n1:7400
        --root-key /tmp/root-key.pem >&2 && cat /tmp/root-key.pem
    tmpfs: [/tmp]
    network_mode: none
    volumes: ["n1:/var/lib/tidings"]

  # Makes a token for each of the other two, once.
  invite:
    image: tidings
    pull_policy: never
    entrypoint: [sh, -ec]
    command:
      - for node in n2 n3; do test -s $$node || tidings cluster invite > $$node; done
    working_dir: /var/lib/tidings-join
    volumes: ["n1:/var/lib/tidings:ro", "join:/var/lib/tidings-join"]
    depends_on: { n1: { condition: service_healthy } }

volumes: { n1: {}, n2: {}, n3: {}, join: {} }
