#!/usr/bin/env bash
# Grows a cluster over three hosts that are each behind a NAT, and publishes and subscribes from a
# fourth while one of them is killed. Set TIDINGS_TRANSPORT=tcp to do the same by TCP.
#
# Usage: tests/nat.sh [TIDINGS]    (needs unshare, ip and nft)
# shellcheck source=tests/namespaces.sh
source "$(dirname "$0")/namespaces.sh"

# Host N has the private address 10.0.N.2. Other hosts reach only its port 7400, as 192.0.2.N:17400,
# and its outgoing packets get a random source port. The script's own namespace is the router.
echo 1 >/proc/sys/net/ipv4/ip_forward
nft -f - <<<'table ip router {
    chain inward { type nat hook prerouting priority dstnat; }
    chain outward { type nat hook postrouting priority srcnat; }
    chain across { type filter hook forward priority 0; policy drop; ct status dnat accept; }
}'
n=0
for host in n1 n2 n3 client; do
    n=$((n + 1))
    add_host "$host"
    set_address "$host" "10.0.$n.2"
    ip link set "to-$host" nomaster
    ip address add "10.0.$n.1/24" dev "to-$host"
    ip -n "$host" route add default via "10.0.$n.1"
    for transport in udp tcp; do
        nft "add rule ip router inward ip daddr 192.0.2.$n $transport dport 17400 dnat to 10.0.$n.2:7400"
    done
    nft "add rule ip router outward ip saddr 10.0.$n.2 snat to 192.0.2.$n fully-random"
done

behind_nat() { echo "--listen 0.0.0.0:7400 --advertise 192.0.2.${1#n}:17400"; }
form_cluster behind_nat

start_traffic a --broker n1
stop_nodes KILL n1
finish_traffic
grep '^failover' "$dir/subscriber.log"

serve n1
client cluster health --wait 60s
echo "three nodes behind NAT joined, failed over and healed"
