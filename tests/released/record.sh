#!/usr/bin/env bash
# record.sh TIDINGS FOLDER one|three
#
# Has that binary write what README.md lists, but for the frames: `three` writes FOLDER/three, and
# `one` writes the rest. FOLDER must hold a config.toml.
# Needs mosquitto_sub and curl.
set -euo pipefail
binary=$(realpath "$1")
feed=$(realpath "$(dirname "$0")/../../data/quakes.jsonl")
folder=$(realpath "$2")
part=$3
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; wait; rm -r "$work"' EXIT
cd "$work"
cp "$folder/config.toml" .
tidings() { "$binary" "$@"; }
await() { for _ in {1..300}; do "$@" && return; sleep 0.1; done; false; }
is_compacted() { [[ -z $(find ./*/lane-* -size +1M) ]]; }
stop() { kill "$1"; wait "$1" || true; }

# Stores one of each kind of thing in the running cluster, whose first node writes to `log`.
store() {
    tidings history set 'quakes/#' --all
    tidings qos set 'alarms/#' --priority 9
    tidings channel create strong 'quakes/#' --filter 'mag >= :least'
    echo "a test's secret" | tidings user add ann --password --subscribe 'status/#' --out ann.toml
    head -30 "$feed" | tidings pub 'quakes/{net}' --lines --publisher importer
    tidings pub status/door open --retain
    tidings pub status/door shut --retain
    tidings pub alarms/fire 'sortez, 逃げて' -a floor=3 -a drill=false -a heat=81.5 -a by=ann
    tidings sub 'quakes/#' --since start --durable pager --count 25 >/dev/null
    tidings sub 'quakes/#' --since start --cursor cursor.txt --count 25 >/dev/null
    tidings sub 'alarms/#' --since start --group wardens --max-attempts 1 --exec false --timeout 1s || (($? == 3))
    mosquitto_sub -p "$(grep -oP 'mqtt on [0-9.]+:\K[0-9]+' log)" -u ann -P "a test's secret" \
        -V 5 -i device -c -q 1 -t status/device -E
    tidings pub status/device queued
    printf 'one\ntwo\n' | tidings pub words --lines
    "$binary" run pairs --in words --since start --out pairs --window 2 -- cat &
    tidings sub pairs --since start --count 2 >/dev/null
    stop $!

    # So that each lane has a checkpoint and rewritten history, and then a tail.
    for _ in {1..8}; do head -c 5M /dev/zero | tidings pub junk; done
    tidings history purge junk --yes
    await is_compacted
    sed -n 31,40p "$feed" | tidings pub 'quakes/{net}' --lines --publisher importer

    tidings sub '#' "\$dead/#" --since start --until now --json >samples.jsonl
}

if [[ $part == three ]]; then
    export TIDINGS_CONTEXT=n1/context.toml
    # serve N FLAG...: starts node N. Its port is outside the ranges from which tests and the system choose.
    serve() {
        local n=$1
        shift
        "$binary" serve --config config.toml --dir "n$n" --name "n$n" --listen "127.0.0.1:745$n" "$@" 2>"n$n.log" &
        servers[n]=$!
        await grep -q 'is listening' "n$n.log"
    }
    # add_users SUFFIX: adds a user with a certificate, one with a token, and one who is then revoked.
    add_users() {
        for user in certified tokened revoked; do
            tidings user add "$user$1" --subscribe 'status/#'
        done
        tidings user certificate "certified$1" --expires 50y --out "certified$1.toml"
        tidings user token "tokened$1" --expires 50y --out "tokened$1.toml"
        tidings user certificate "revoked$1" --expires 50y --out "revoked$1.toml"
        tidings user revoke "revoked$1" --yes
    }
    grep -Ev '^(dir|name|listen|lanes) ' "$folder/config.toml" >config.toml
    serve 1 --lanes 2
    ln -s n1.log log
    join() {
        tidings cluster invite --expires 30d >"n$1-token.txt"
        serve "$1" --join-file "n$1-token.txt"
        tidings cluster health --wait 1m
    }
    join 2
    join 3
    store
    add_users 1
    tidings user deny certified1 --subscribe 'status/secret'
    tidings user limit certified1 --connections 10
    tidings cluster invite --expires 30d >unused-token.txt

    # A change of members makes the coordinator write a checkpoint, which then has all of the above.
    join 4
    stop "${servers[4]}"
    tidings cluster remove n4 --yes

    # The removal ends with one more checkpoint. Most of what follows comes after that, and so is only in the log.
    add_users 2
    tidings history set 'status/+' --last 5
    tidings qos set 'sirens/#' --priority 8
    tidings channel create weak 'quakes/#' --filter 'mag < :most'
    tidings user allow '*' --channel weak
    tidings user limit certified2 --rate 1000
    tidings cluster invite --expires 30d >unused-token2.txt
    tidings cluster drain n2
    tidings cluster resume n2
    tidings cluster health --wait 1m
    for list in history qos channel user; do
        printf '%s list --json\t%s\n' "$list" "$(tidings "$list" list --json)"
    done >settings.txt
    cp n1/context.toml administrator.toml
    for n in 1 2 3; do stop "${servers[n]}"; done

    rm -f n?/lock n?/boot-id n[34]-token.txt
    mkdir "$folder/three"
    cp -R n? ./*.toml ./*.txt samples.jsonl "$folder/three"
    exit
fi

export TIDINGS_CONTEXT=node/context.toml
"$binary" serve --config config.toml 2>log &
server=$!
await grep -q 'is listening' log
store
tidings backup backup.tidings
# So that there is a client to report.
"$binary" sub status/door --retained >listened &
listener=$!
await test -s listened
while read -ra command; do
    printf '%s\t%s\n' "${command[*]} --json" "$(tidings "${command[@]}" --json)"
done >reports.txt <<END
cluster status
cluster health
cluster events --since start
clients
topics
lanes
stages
top --count 1
subscriptions list
subscriptions show wardens
history list
qos list
channel list
user list
explain --topic quakes/ak --since start --count 1 --subscription pager
sub status/door --retained --count 1
sim list
END
stop $listener
stop $server

list_flags() {
    local help name
    help=$(tidings "$@" -h | sed '/^Example/,$d')
    (($#)) && printf '%s\t%s\n' "$*" "$(grep -oP '^ +\K(-\w, )?--[a-z-]+' <<<"$help" | tr -d , | xargs)"
    sed -n '/^Commands:/,/^$/p' <<<"$help" | { grep -oP '^  \K(?!help)[a-z]+' || true; } | while read -r name; do
        list_flags "$@" "$name"
    done
}
list_flags >flags.txt

"$binary" dev --dir dev --any-port &
await test -e dev/nodes.json
sleep 1
curl -sf "$(grep -oPm1 '"http": *"\K[^"]+' dev/nodes.json | head -1)/metrics" | grep '^# TYPE' >metrics.txt
# A single node has no links and no problems, so those are recorded here.
export TIDINGS_CONTEXT=dev/context.toml
printf 'cluster status --json\t%s\n' "$(tidings cluster status --json)" >reports-of-three.txt
kill -KILL "$(grep -oP '"pid": *\K[0-9]+' dev/nodes.json | tail -1)"
sleep 2
printf 'cluster health --json\t%s\n' "$(tidings cluster health --json || true)" >>reports-of-three.txt
stop $!

rm -f node/lock node/context.toml node/boot-id
cp -R node ann.toml backup.tidings samples.jsonl ./*.txt "$folder"
