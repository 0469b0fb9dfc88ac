#!/usr/bin/env bash
# Fills the disk under a real three-node cluster and frees it again, and checks that publishes are
# refused, reads go on, nodes start again, and the cluster recovers by itself. The disk is a small file system in a
# mount namespace of its own.
#
# Usage: tests/full-disk.sh [TIDINGS]    (needs unshare and ip)
# shellcheck source=tests/namespaces.sh
source "$(dirname "$0")/namespaces.sh"

disk=$(mktemp -d)
mount -t tmpfs -o size=256m tmpfs "$disk"
export TIDINGS_CONTEXT=$disk/context.toml
"$tidings" dev --dir "$disk" --any-port 2>/dev/null &
dev=$!
await test -e "$disk/nodes.json"

mapfile -t nodes < <(grep -oP '"pid": *\K\d+' "$disk/nodes.json")

replay() { "$tidings" sub a --since start --until now --timeout 30s 2>/dev/null; }

seq 1000 | "$tidings" pub a --lines
cat /dev/zero >"$disk/filler" 2>/dev/null || true
status=0
until refusal=$(head -c 100000 /dev/zero | "$tidings" pub filler 2>&1); status=$?; ((status)); do :; done
[[ $status == 4 && $refusal == *"is full"* ]] || { echo "not refused: $refusal" >&2; exit 1; }
replay | cmp - <(seq 1000)
if "$tidings" cluster health 2>/dev/null; then exit 1; fi

# Every node is killed, and must start again with no free disk space.
kill -KILL "${nodes[@]}" "$dev"
wait "$dev" 2>/dev/null || true
cat /dev/zero >>"$disk/filler" 2>/dev/null || true
sleep 1
for node in n1 n2 n3; do "$tidings" serve --dir "$disk/$node" 2>/dev/null & done
replay | cmp - <(seq 1000)
"$tidings" history purge filler --yes

rm "$disk/filler"
"$tidings" cluster health --wait 60s
sleep 0.2
seq 1001 2000 | "$tidings" pub a --lines
replay | cmp - <(seq 2000)
echo "refused while full ($refusal), served reads, and recovered"
