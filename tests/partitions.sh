#!/usr/bin/env bash
# Cuts a real three-node cluster apart with nftables, under numbered traffic, and checks that every
# sample arrives once and in order while the cut lasts. It runs in a network namespace of its own,
# so it touches no other traffic.
#
# Usage: tests/partitions.sh [TIDINGS]    (needs unshare, ip and nft)
set -euo pipefail

tidings=$(realpath "${1:-target/release/tidings}")
if [[ ${2:-} != --inside ]]; then
    exec unshare --map-root-user --net "$BASH" "$0" "$tidings" --inside
fi

readonly samples=2000 n1=7400 n2=7401 n3=7402
dir=$(mktemp -d)
export TIDINGS_CONTEXT=$dir/context.toml

finish() {
    jobs -pr | xargs -r kill
    wait
    rm -rf "$dir"
}
trap finish EXIT

# Waits up to a minute for a command to succeed.
await() {
    local try
    for ((try = 0; try < 600; try++)); do
        "$@" && return
        sleep 0.1
    done
    echo "still waiting for: $*" >&2
    return 1
}

# trial TOPIC RULE...: both clients start on n1, and the rules drop packets from the first second on.
trial() {
    local topic=$1 rule subscriber publisher
    shift
    "$tidings" sub "$topic" --broker n1 --count "$samples" --timeout 60s >"$dir/out" 2>"$dir/$topic.events" &
    subscriber=$!
    await grep -qs '^subscribed' "$dir/$topic.events"
    seq "$samples" | "$tidings" pub "$topic" --broker n1 --lines --rate 400 2>"$dir/stored" &
    publisher=$!
    sleep 1
    nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }'
    for rule in "$@"; do
        nft "add rule ip cut in $rule drop"
    done
    wait "$publisher" || { cat "$dir/stored" >&2; return 1; }
    wait "$subscriber" || { cat "$dir/$topic.events" >&2; return 1; }
    seq "$samples" | cmp - "$dir/out"
    if "$tidings" cluster health >/dev/null 2>&1; then
        echo "$topic: the rules cut nothing" >&2
        return 1
    fi

    nft delete table ip cut
    "$tidings" cluster health --wait 60s >/dev/null
    for broker in n1 n2 n3; do
        "$tidings" sub "$topic" --broker "$broker" --since start --until now 2>/dev/null | cmp - "$dir/out"
    done
    echo "$topic: $samples samples, once and in order, live and from each broker;" \
        "$(grep -c '^failover' "$dir/$topic.events") failovers"
}

ip link set lo up
"$tidings" dev --dir "$dir" 2>"$dir/dev.log" &
await test -e "$dir/nodes.json"

# A node dials from the port that it listens on, so ports tell the nodes apart.
trial cut-off "udp sport $n1" "udp dport $n1"
trial cut-from-peers "udp sport $n1 udp dport { $n2, $n3 }" "udp sport { $n2, $n3 } udp dport $n1"
trial one-way "udp sport $n1 udp dport { $n2, $n3 }"
trial single-link "udp sport $n1 udp dport $n2" "udp sport $n2 udp dport $n1"
