#!/usr/bin/env bash
# Restarts all three nodes of a cluster with new addresses, under numbered traffic that must arrive once and in order.
#
# The first two trials play deploy/kubernetes.yaml through, on IPv4 and on IPv6. Each pod is a network namespace that
# runs the manifest's own script. In the third trial the nodes know each other by IP address, and need `--peer`.
#
# Usage: tests/moving.sh [TIDINGS]    (needs unshare, ip, jq, curl, socat, prometheus and mosquitto_pub)
# shellcheck source=tests/namespaces.sh
source "$(dirname "$0")/namespaces.sh"

deploy=$(realpath "$(dirname "$0")/../deploy")
readonly pods=(tidings-{0,1,2}) domain=tidings-nodes.tidings.svc.cluster.local public_name=tidings.example.org
readonly tokens=/var/lib/tidings-join

mount -t tmpfs tmpfs /var/lib
mkdir /var/lib/tidings "$dir/bin"
ln -s "$tidings" "$dir/bin/tidings"
awk '/^---/ { inside = 0 } inside { print substr($0, 5) } /^  node: \|/ { inside = 1 }' \
    "$deploy/kubernetes.yaml" >"$dir/bin/node"
# `container POD COMMAND...` gives the command the pod's volume and environment, on the host that it is run on.
cat >"$dir/bin/container" <<END
#!/bin/bash -e
mount --bind "$dir/\$1" /var/lib/tidings
export POD_NAME=\$1 POD_IP=\$(getent hosts "\$1.$domain" | cut -d ' ' -f 1)
export NAMESPACE=tidings PUBLIC_NAME=$public_name TIDINGS_CONTEXT=/var/lib/tidings/node/context.toml
exec "\${@:2}"
END
chmod +x "$dir"/bin/{node,container}
PATH=$dir/bin:$PATH

# in_pod POD COMMAND...: as `kubectl exec`.
in_pod() { on "$1" container "$@"; }

# The last number that an address was given. No address is used twice.
last_number=0

# move HOST [NAME]: gives the host a new address that begins with `prefix`.
move() { set_address "$1" "$prefix$((++last_number))" "${2:-$1}"; }

start_pod() {
    mkdir -p "$dir/$1"
    move "$1" "$1.$domain"
    start_node "$1" container "$1" "$dir/bin/node" serve
}

# The readiness probe, which asks by IP address and checks no certificate.
is_ready() {
    local address
    address=$(getent hosts "$1.$domain" | cut -d ' ' -f 1)
    [[ $address != *:* ]] || address=[$address]
    on client curl --noproxy '*' --silent --fail --insecure --max-time 2 "https://$address:7443/ready" >/dev/null
}

found_in_pods() {
    local pod
    mkdir "$tokens"
    for pod in "${pods[@]}"; do start_pod "$pod"; done
    refused 'only tidings-0' in_pod tidings-1 "$dir/bin/node" found
    in_pod tidings-0 "$dir/bin/node" found >"$dir/root-key.pem"
    grep -q 'PRIVATE KEY' "$dir/root-key.pem"
    if grep -rlF "$(sed -n 3p "$dir/root-key.pem")" "$dir"/tidings-0; then fail "the root key is on the volume"; fi
    await is_ready tidings-0
    for pod in "${pods[@]:1}"; do invite "$pod"; done
    for pod in "${pods[@]}"; do await is_ready "$pod"; done
    add_client in_pod tidings-0 tidings
    client cluster health --wait 2m
}

# invite POD: puts a token in the secret, whose files appear whole.
invite() { in_pod "${2:-tidings-0}" tidings cluster invite >"$dir/token" && mv "$dir/token" "$tokens/$1"; }

is_scraped() {
    on client curl --noproxy '*' -sG 127.0.0.1:9090/api/v1/query --data-urlencode 'query=count(tidings_ready == 1)' |
        grep -q '"3"'
}

# Runs Prometheus on deploy/prometheus.yml until it has scraped every pod.
check_scrape() {
    mkdir "$dir/prometheus"
    cp "$deploy"/{prometheus,alerts}.yml "$dir/prometheus"
    client user add prometheus --role monitor
    client user certificate prometheus --pem "$dir/prometheus/tidings"
    start_node client prometheus --config.file "$dir/prometheus/prometheus.yml" \
        --storage.tsdb.path "$dir/prometheus/data" --web.listen-address 127.0.0.1:9090
    await is_scraped
    stop_nodes TERM client
}

# Publishes through a stand-in for the load balancer, from a host that cannot resolve the pods' names.
check_route_from_outside() {
    local port forwarders=() listen=TCP4-LISTEN
    [[ $prefix != *:* ]] || listen=TCP6-LISTEN
    move balancer "$public_name"
    for port in 7400 8883; do
        ip netns exec balancer socat "$listen:$port,fork,reuseaddr" "TCP:tidings-1.$domain:$port" 2>/dev/null &
        forwarders+=($!)
    done
    grep -F "$public_name" "$dir/hosts" >"$dir/public-hosts"
    {
        echo "addresses = [\"$public_name:7400\"]"
        echo 'fixed-addresses = true'
        sed -z 's/addresses = \[[^]]*\]//' "$dir/client.toml"
    } >"$dir/outside.toml"
    client user certificate tester --pem "$dir/keys"
    outside "$tidings" --context "$dir/outside.toml" pub outside native
    outside mosquitto_pub -h "$public_name" -p 8883 --cafile "$dir/keys/authority.pem" \
        --cert "$dir/keys/certificate.pem" --key "$dir/keys/key.pem" -q 1 -t outside -m mqtt
    [[ $(client sub outside --since start --until now 2>/dev/null | xargs) == 'native mqtt' ]]
    refused "the name tidings-.* does not resolve" outside "$tidings" --context "$dir/client.toml" pub outside lost
    kill "${forwarders[@]}"
}

outside() { on client sh -c "mount --bind $dir/public-hosts /etc/hosts && exec \"\$@\"" sh "$@"; }

# tidings-0 comes back with an empty volume. It must not found a cluster, and joins as a new node once it has a token.
check_lost_volume() {
    stop_nodes KILL tidings-0
    rm -r "$dir/tidings-0"
    start_pod tidings-0
    await grep -q waiting "$dir/tidings-0.log"
    refused 'founded already' in_pod tidings-0 "$dir/bin/node" found
    client cluster remove tidings-0 --yes
    invite tidings-0 tidings-1
    await is_ready tidings-0
    client cluster health --wait 2m
}

# trial_by_name PREFIX
trial_by_name() {
    local pod
    prefix=$1
    echo "== pods on $prefix*"
    move client
    found_in_pods
    start_traffic numbers

    echo "== all pods are killed at once"
    stop_nodes KILL "${pods[@]}"
    for pod in "${pods[@]}"; do start_pod "$pod"; done
    await_traffic
    client cluster health --wait 2m

    echo "== the pods are replaced one by one"
    for pod in "${pods[@]}"; do
        stop_nodes TERM "$pod"
        start_pod "$pod"
        await is_ready "$pod"
        client cluster health --wait 2m
    done

    echo "== tidings-0 loses its volume"
    check_lost_volume
    finish_traffic
    check_scrape
    check_route_from_outside
    stop_nodes KILL "${pods[@]}"
    rm -r "$tokens" "$dir"/{tidings-?,prometheus,keys,client.toml,root-key.pem}
}

address_of() { echo "$(getent hosts "$1" | cut -d ' ' -f 1):7400"; }

# Clients are told a name, for they could not find a node whose every address has changed.
by_ip() { echo "--listen $(address_of "$1") --advertise-client $1:7400"; }

trial_by_ip() {
    local host expected
    prefix=10.0.0.
    echo "== nodes that know each other by IP address"
    for host in n1 n2 n3 client; do move "$host"; done
    form_cluster by_ip
    start_traffic numbers
    stop_nodes KILL n1 n2 n3
    for host in n1 n2 n3; do move "$host"; done
    expected="$(address_of n1) $(address_of n2) $(address_of n3)"
    for host in n1 n2 n3; do
        serve "$host" --listen "$(address_of "$host")" --advertise-client "$host:7400" --peer "${expected// /,}"
    done
    finish_traffic
    client cluster health --wait 2m
    [[ $(client cluster status --json | jq -r '.nodes[].address' | xargs) == "$expected" ]]

    # The cluster has recorded the new addresses, so the next start needs no `--peer`.
    stop_nodes KILL n1 n2 n3
    for host in n1 n2 n3; do serve "$host"; done
    client cluster health --wait 2m
}

for host in "${pods[@]}" n1 n2 n3 balancer client; do add_host "$host"; done
trial_by_name 10.0.0.
trial_by_name fd00::
trial_by_ip
echo "the nodes moved, and their clients carried on, in $SECONDS s"
