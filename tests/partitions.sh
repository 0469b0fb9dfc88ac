#!/usr/bin/env bash
# Cuts a real three-node cluster apart with nftables, for UDP and TCP alike, under numbered traffic. Checks that every
# sample arrives once and in order while the cut lasts.
#
# Usage: tests/partitions.sh [TIDINGS]    (needs unshare, ip and nft)
# shellcheck source=tests/namespaces.sh
source "$(dirname "$0")/namespaces.sh"

declare -A addresses=([n1]=10.0.0.1 [n2]=10.0.0.2 [n3]=10.0.0.3 [client]=10.0.0.9)

# trial TOPIC FROM:TO...: both clients start on n1, and then no packet passes from each FROM to its TO.
trial() {
    local topic=$1 cut host
    echo "== $topic"
    start_traffic "$topic" --broker n1
    for cut in "${@:2}"; do
        drop "${cut#*:}" input "ip saddr ${addresses[${cut%:*}]}"
    done
    finish_traffic
    if client cluster health &>/dev/null; then fail "the rules cut nothing"; fi

    for host in "${!addresses[@]}"; do on "$host" nft flush ruleset; done
    client cluster health --wait 60s >/dev/null
    for host in n1 n2 n3; do
        client sub "$topic" --broker "$host" --since start --until now 2>/dev/null | cmp - "$dir/sent"
    done
}

for host in "${!addresses[@]}"; do
    add_host "$host"
    set_address "$host" "${addresses[$host]}"
done
form_cluster by_name

trial cut-off n1:{n2,n3,client} {n2,n3,client}:n1
trial cut-from-peers n1:{n2,n3} {n2,n3}:n1
trial one-way n1:{n2,n3}
trial single-link n1:n2 n2:n1
echo "every sample passed each cut, and each broker replays them all"
