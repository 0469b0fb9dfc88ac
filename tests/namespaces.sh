# What the scripts in this folder share: hosts that are network namespaces, and numbered traffic between them.
#
# A script sources this file first, with its own arguments, of which the first is the binary to test. That starts the
# script again in network, mount and process namespaces of its own. So it reaches no other host, and its processes,
# mounts and files end with it.
# shellcheck shell=bash
set -euo pipefail

tidings=$(realpath "${1:-target/release/tidings}")
if (($$ != 1)) || [[ ${2:-} != --inside ]]; then
    as_root=()
    ((EUID == 0)) || as_root=(--map-root-user)
    exec unshare "${as_root[@]}" --net --mount --pid --fork --kill-child --mount-proc "$BASH" "$0" "$tidings" --inside
fi

dir=/run/test
mount -t tmpfs tmpfs /run
mkdir "$dir"
export HOME=$dir TMPDIR=$dir
unset TIDINGS_CONTEXT XDG_CONFIG_HOME XDG_DATA_HOME
trap '(($? == 0)) || find "$dir" -maxdepth 1 -name "*.log" -exec tail -v -n 15 {} + >&2' EXIT

# One hosts file stands in for DNS, on every host.
echo '127.0.0.1 localhost' >"$dir/hosts"
echo 'hosts: files' >"$dir/nsswitch.conf"
mount --bind "$dir/hosts" /etc/hosts
mount --bind "$dir/nsswitch.conf" /etc/nsswitch.conf
ip link set lo up
ip link add name switch up type bridge

# The process id of each host's node.
declare -A node_pids

fail() {
    echo "failed: $*" >&2
    exit 1
}

# await COMMAND...: waits up to two minutes for the command to succeed.
await() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        ((SECONDS < deadline)) || fail "still waiting for: $*"
        sleep 0.1
    done
}

# refused PATTERN COMMAND...: the command must fail, with an error that matches the regular expression.
refused() {
    local error
    if error=$("${@:2}" 2>&1); then fail "not refused: ${*:2}"; fi
    [[ $error =~ $1 ]] || fail "the error of '${*:2}' does not match '$1': $error"
}

# on HOST COMMAND...
on() { ip netns exec "$@"; }

# add_host HOST: makes a host whose eth0 is on the switch, and has no address yet.
add_host() {
    ip netns add "$1"
    ip link add name "to-$1" up master switch type veth peer name eth0 netns "$1"
    ip -n "$1" link set lo up
    ip -n "$1" link set eth0 up
}

# set_address HOST ADDRESS [NAME]: replaces the host's address, and points its name at the new one.
set_address() {
    local name=${3:-$1} others
    ip -n "$1" address flush dev eth0 scope global
    if [[ $2 == *:* ]]; then
        ip -n "$1" address add "$2/64" dev eth0 nodad
    else
        ip -n "$1" address add "$2/24" dev eth0
    fi
    others=$(awk -v name="$name" '$2 != name' "$dir/hosts")
    printf '%s\n' "$others" "$2 $name" >"$dir/hosts"
}

# drop HOST HOOK MATCH: has the host's firewall drop the packets that match, at the hook `input` or `output`.
drop() {
    on "$1" nft "add table inet firewall; add chain inet firewall $2 { type filter hook $2 priority 0; };
        add rule inet firewall $2 $3 drop"
}

# start_node HOST COMMAND...: runs the command in the background as the host's node.
start_node() {
    : >"$dir/$1.log"
    ip netns exec "$@" </dev/null &>>"$dir/$1.log" &
    node_pids[$1]=$!
}

is_listening() {
    kill -0 "${node_pids[$1]}" || fail "the node on $1 has ended"
    grep -q 'is listening' "$dir/$1.log"
}

# serve HOST FLAG...: starts the host's node, and waits until it listens.
serve() {
    start_node "$1" "$tidings" serve --dir "$dir/$1" --name "$@"
    await is_listening "$1"
}

# stop_nodes SIGNAL HOST...: signals the nodes together, and waits until they have ended.
stop_nodes() {
    local host pids=()
    for host in "${@:2}"; do pids+=("${node_pids[$host]}"); done
    kill "-$1" "${pids[@]}"
    wait "${pids[@]}" 2>/dev/null || [[ $1 == KILL ]]
}

# client ARGUMENT...: runs a command of Tidings on the host `client`.
client() { on client "$tidings" --context "$dir/client.toml" "$@"; }

# add_client COMMAND...: makes the context for `client`. The command must run Tidings as an administrator.
add_client() { "$@" user add tester --role administrator --out "$dir/client.toml"; }

# form_cluster FUNCTION: founds a cluster on the host n1, and joins n2 and n3 to it. `FUNCTION HOST` prints the flags
# that give the host's node its addresses.
form_cluster() {
    local host flags
    read -ra flags < <("$1" n1)
    on n1 "$tidings" init --dir "$dir/n1" --name n1 --root-key "$dir/root-key.pem" "${flags[@]}"
    serve n1 "${flags[@]}"
    add_client on client "$tidings" --context "$dir/n1/context.toml"
    for host in n2 n3; do
        read -ra flags < <("$1" "$host")
        serve "$host" "${flags[@]}" --join "$(client cluster invite)"
    done
    client cluster health --wait 2m
    client context update
}

# by_name HOST: the flags of a node that is known by its host's name.
by_name() { echo "--listen 0.0.0.0:7400 --advertise $1:7400"; }

# Prints about 400 numbers a second until `finish_traffic`, and for at most ten minutes.
count_up() {
    local n
    for ((n = 0; n < 240000; n += 20)); do
        [[ ! -e $dir/enough ]] || break
        seq $((n + 1)) $((n + 20))
        sleep 0.05
    done
}

# start_traffic TOPIC FLAG...: starts a subscriber and a publisher on the host `client`, both with these flags.
start_traffic() {
    rm -f "$dir"/{enough,subscriber.log}
    : >"$dir/sent"
    ip netns exec client "$tidings" --context "$dir/client.toml" sub "$@" >"$dir/received" 2>"$dir/subscriber.log" &
    subscriber=$!
    await grep -qs '^subscribed' "$dir/subscriber.log"
    count_up | tee "$dir/sent" | client pub "$@" --lines --timeout 2m 2>"$dir/publisher.log" &
    publisher=$!
    await_traffic
}

has_received() {
    kill -0 "$subscriber" || fail "the subscriber has ended"
    (($(wc -l <"$dir/received") >= $1))
}

# Waits until the subscriber has numbers that are yet to be published.
await_traffic() { await has_received $(($(wc -l <"$dir/sent") + 400)); }

# Ends the traffic, once more of it has passed, and checks that every number came once and in order.
finish_traffic() {
    await_traffic
    touch "$dir/enough"
    wait "$publisher"
    await has_received "$(wc -l <"$dir/sent")"
    kill "$subscriber"
    wait "$subscriber" || true
    cmp "$dir/sent" "$dir/received"
    echo "$(wc -l <"$dir/sent") samples came once and in order;" \
        "the subscriber failed over $(grep -c '^failover' "$dir/subscriber.log") times"
}
