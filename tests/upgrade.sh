#!/usr/bin/env bash
# Checks what three releases do when they meet, on loopback: the refusals across the change of protocol,
# and a rolling upgrade to the next feature level.
#
# Usage: tests/upgrade.sh OLD CURRENT NEXT    (needs jq)
#
# OLD is a binary of format 1. NEXT is CURRENT's source, built with `--features next-feature-level`.
set -euo pipefail

old=$(realpath "$1")
current=$(realpath "$2")
next=$(realpath "$3")
dir=$(mktemp -d)
trap 'jobs -pr | xargs -r kill || true; wait; rm -rf "$dir"' EXIT
cd "$dir"
export HOME=$dir
declare -A pids

fail() {
    echo "FAILED: $1" >&2
    tail -n 20 output ./*.log >&2
    exit 1
}

# serve BINARY NAME FLAG...: starts a node in the directory NAME, and waits until it listens.
serve() {
    : >"$2.log"
    "$1" serve --dir "$2" "${@:3}" </dev/null 2>>"$2.log" &
    pids[$2]=$!
    wait_for_log "$2" 'is listening'
}

wait_for_log() {
    for _ in {1..600}; do
        grep -Eq "$2" "$1.log" && return
        sleep 0.1
    done
    fail "$1 never logged '$2'"
}

stop() {
    kill "${pids[$1]}"
    wait "${pids[$1]}" || fail "$1 did not stop cleanly"
}

# replace NAME BINARY: one step of a rolling upgrade.
replace() {
    stop "$1"
    serve "$2" "$1"
    passes "$current" cluster health --wait 1m
}

passes() {
    timeout 120 "$@" </dev/null >output 2>&1 || fail "$*"
}

# refused PATTERN COMMAND...: the command must end by itself with an error that matches.
refused() {
    local status=0
    timeout 60 "${@:2}" </dev/null >output 2>&1 || status=$?
    ((status > 0 && status < 100)) || fail "status $status from ${*:2}"
    grep -Eq "$1" output || fail "no '$1' from ${*:2}"
}

# has_status FILTER: the jq filter must be true of the cluster's status.
has_status() {
    passes "$current" cluster status --json
    jq -e "$1" output >/dev/null || fail "the status lacks $1"
}

# versions NODE DIALLER: the message that names the protocol's version at each end.
versions() { echo "node speaks version $1 .* version $2"; }

echo 'Format 1 and format 2 refuse each other, and name both versions'
serve "$old" first --listen 127.0.0.1:0
export TIDINGS_CONTEXT=first/context.toml
old_token=$("$old" cluster invite 2>/dev/null)
serve "$old" second --listen 127.0.0.1:0 --join "$old_token"
serve "$old" third --listen 127.0.0.1:0 --join "$("$old" cluster invite 2>/dev/null)"
passes "$old" cluster health --wait 1m
passes "$old" pub kept 1
old_token=$("$old" cluster invite 2>/dev/null)
cp first/context.toml old-context.toml
export TIDINGS_CONTEXT=old-context.toml
refused "$(versions 1 2)" "$current" pub kept refused

stop first
stop second
serve "$current" first
serve "$current" second
wait_for_log third "$(versions '[12]' '[12]')"
stop third
refused "$(versions 2 1)" "$old" pub kept refused
refused "$(versions 2 1)" "$old" serve --dir fourth --listen 127.0.0.1:0 --join "$old_token"
serve "$current" third
passes "$current" cluster health --wait 1m
passes "$current" pub kept 2

echo 'The next level is refused until every node knows it and the cluster is finalized'
replace first "$next"
has_status '.feature_level == 2 and [.nodes[].feature_levels.newest] == [3, 2, 2]'
export TIDINGS_CONTEXT=first/context.toml
refused 'tidings cluster finalize' "$next" cluster rehearse
replace second "$next"
refused 'n3' "$next" cluster finalize
has_status '.feature_level == 2'
replace third "$next"
refused 'tidings cluster finalize' "$next" cluster rehearse
replace second "$current"
refused 'n2' "$next" cluster finalize
replace second "$next"
passes "$next" cluster finalize
has_status '.feature_level == 3'
passes "$next" cluster rehearse

echo 'A client of the release before still works, and its node refuses to start'
passes "$current" pub kept 3
stop third
refused 'feature level 3.*install the newer release' "$current" serve --dir third
passes "$next" check third
serve "$next" third
passes "$current" cluster health --wait 1m
kept=$("$current" sub kept --since start --until now --broker n3 2>output | xargs)
[[ $kept == '1 2 3' ]] || fail "n3 has '$kept'"
for node in first second third; do stop "$node"; done

echo 'An upgrade under traffic loses and repeats nothing'
unset TIDINGS_CONTEXT
"$current" bench chaos --upgrade-to "$next" </dev/null
