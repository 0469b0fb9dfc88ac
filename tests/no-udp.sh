#!/usr/bin/env bash
# Checks that Tidings works, with no setting changed, where a firewall drops all UDP. Then blocks TCP as well, and
# checks that the errors say so.
#
# Usage: tests/no-udp.sh [TIDINGS]    (needs unshare, ip, nft and jq)
# shellcheck source=tests/namespaces.sh
source "$(dirname "$0")/namespaces.sh"
unset TIDINGS_TRANSPORT

n=0
for host in n1 n2 n3 n4 client; do
    add_host "$host"
    set_address "$host" "10.0.0.$((++n))"
    drop "$host" input 'meta l4proto udp'
done
# Where the sender's own firewall drops a packet, the sender gets an error, and not just silence.
drop n3 output 'meta l4proto udp'

echo "== the demo, and bench chaos"
on client "$tidings" demo
on client "$tidings" bench chaos --duration 20s

echo "== three hosts"
form_cluster by_name
start_traffic a --broker n1
client cluster status --json | jq -e '[.nodes[].links[]] | length == 6 and all(. == "tcp")' >/dev/null
client clients --json | jq -e 'length >= 2 and all(.transport == "tcp")' >/dev/null
client cluster status | grep -i tcp
client clients | grep -i tcp
stop_nodes KILL n1
finish_traffic
serve n1
client cluster health --wait 60s

echo "== a port that is blocked for both transports"
token=$(client cluster invite)
for host in n1 n2 n3; do drop "$host" input 'tcp dport 7400'; done
blocked='no answer by UDP.* no answer by TCP.* a firewall blocks the port'
refused "$blocked" client pub a lost
refused "$blocked" on n4 timeout 120 "$tidings" serve --dir "$dir/n4" --listen n4:7400 --join "$token"
echo "everything worked by TCP alone, and the errors name the blocked port"
