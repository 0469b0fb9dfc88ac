#!/usr/bin/env bash
# Runs every command of docs/operations.md, in order and as it is written, each on the hosts that its
# first line names. A host is a network namespace with its own /etc, /usr/local, /var/lib and so on.
# `ssh` and `systemctl` are stand-ins, and nothing outside the namespaces is changed.
#
# Usage: tests/operations.sh [TIDINGS]
# Needs root, unshare, ip, systemd-analyze, socat, curl, prometheus and mosquitto_pub.
# shellcheck disable=SC2016,SC2029  # Each string is expanded on the side that it is meant to be.
# shellcheck source=tests/namespaces.sh
source "$(dirname "$0")/namespaces.sh"

project=$(realpath "$(dirname "$0")/..")
mkdir -p /run/{bin,blocks,checkout/target/release}
cp -r "$project/deploy" /run/checkout
cp "$tidings" /run/checkout/target/release/tidings

cat >/run/bin/ssh <<'END'
#!/usr/bin/env bash
host=${1%.example.org}
exec nsenter --target "$(<"/run/$host/pid")" --net --mount --uts env --ignore-environment --chdir=/run/checkout \
    HOME=/root PATH=/run/bin:/usr/local/bin:/usr/sbin:/usr/bin HOST="$host" bash -euo pipefail -c "${*:2}"
END
cat >/run/bin/systemctl <<'END'
#!/usr/bin/env bash
set -euo pipefail
unit=${*: -1} && state=/run/$HOST/$unit
if [[ $1 =~ stop|restart && -e $state.pid ]]; then
    kill "$(<"$state.pid")"
    timeout 30 tail --pid "$(<"$state.pid")" -s 0.05 -f /dev/null
    rm "$state.pid"
fi
[[ $1 != stop ]] || exit 0
key() { sed -n "s/^$1=//p" /etc/systemd/system/tidings.service; }
if [[ $unit == tidings ]]; then
    systemd-analyze verify /etc/systemd/system/tidings.service
    user=$(key User) command=$(key ExecStart)
    install -d -m "$(key StateDirectoryMode)" -o "$user" "/var/lib/$(key StateDirectory)"
else
    user=prometheus command=prometheus
    install -d -o "$user" /var/lib/prometheus
fi
timeout 60 socat -u "UNIX-RECVFROM:$state.notify,mode=777" "CREATE:$state.told" & listener=$!
until [[ -S $state.notify ]]; do sleep 0.01; done
NOTIFY_SOCKET=$state.notify setpriv --reuid "$user" --regid "$user" --clear-groups $command \
    </dev/null &>>"/run/test/$HOST-$unit.log" &
echo $! >"$state.pid"
if [[ $unit == tidings ]]; then wait $listener && grep -q READY=1 "$state.told"; else kill $listener; fi
END
chmod +x /run/bin/*
PATH=/run/bin:$PATH

hosts=(admin n1 n2 n3)
n=0
for host in "${hosts[@]}"; do
    add_host "$host"
    set_address "$host" "10.0.0.$((++n))" "$host.example.org"
    ip netns exec "$host" unshare --uts sleep 1800 &
    mkdir "/run/$host" && echo $! >"/run/$host/pid"
    await grep -qx sleep "/proc/$!/comm"
    ssh "$host" "hostname $host.example.org
        mkdir /run/$host/{etc,work}
        mount -t overlay -o lowerdir=/etc,upperdir=/run/$host/etc,workdir=/run/$host/work overlay /etc
        for file in hosts nsswitch.conf; do mount --bind $dir/\$file /etc/\$file; done
        for dir in /usr/local/bin /var/{lib,log,backups} /root; do mount -t tmpfs -o mode=755 tmpfs \$dir; done"
done

awk '/^```sh/ { file = sprintf("/run/blocks/%02d", ++n); next } /^```/ { file = "" } file { print >file }' \
    "$project/docs/operations.md"

is_scraped() {
    ssh admin "curl -sG 127.0.0.1:9090/api/v1/query \
        --data-urlencode 'query=count(tidings_ready == 1 and time() - timestamp(tidings_ready) < 6)'" | grep -q '"3"'
}

# keep_context HOST FILE: keeps a copy of a context that works now, and that a later step must void.
keep_context() { ssh "$1" "cp $2 /run/old.toml && tidings --context /run/old.toml sub sensors/x --until now 2>/dev/null"; }
check_kept_context_is_void() {
    refused 'certificate|credential|authority' ssh admin tidings --context /run/old.toml sub sensors/x --until now
}

check_no_node_has_a_root_key() {
    local host key
    for host in n1 n2 n3; do
        for key in /run/checkout/root-key*.pem; do
            ssh "$host" "! grep -rlF -- '$(sed -n 3p "$key")' /var/lib/tidings /etc/tidings" || fail "$host has $key"
        done
    done
}

for block in /run/blocks/*; do
    text=$(<"$block") has_run=
    case $text in
    '# On n3'*'rm -rf'*) keep_context n3 /var/lib/tidings/context.toml ;;
    *'rotate-authority --root-key'* | *'tidings backup'*) keep_context admin pager.toml ;;
    esac
    for host in "${hosts[@]}"; do
        head -n 1 "$block" | grep -qw "$host" || continue
        echo "== $host: $(sed -n 2p "$block") …"
        ssh "$host" "source $block" </dev/null
        has_run=yes
    done
    [[ $has_run ]] || fail "this block names no host: $text"

    # After any step, the published sample must still be stored, and Prometheus must see all three nodes.
    if [[ $text =~ health|recover|restore|finalize|--finish && -e /run/checkout/pager.toml ]]; then
        [[ $(ssh n1 "tidings sub 'sensors/#' --since start --until now 2>/dev/null") == 21.5 ]]
    fi
    if [[ $text =~ 'restart prometheus'|--finish ]]; then await is_scraped; fi
    if [[ $text =~ shred|--finish ]]; then check_no_node_has_a_root_key; fi
    if [[ $text =~ 'cluster remove'|--finish|root-key-3 ]]; then check_kept_context_is_void; fi
done

ssh admin "mosquitto_pub -h n3.example.org -p 8883 --cafile authority.pem -u roof -P 'a long secret' -q 1 -t sensors/roof/celsius -m 22"
[[ $(ssh admin "tidings --context pager.toml sub 'sensors/#' --durable pager --until now --allow-gaps") == 22 ]]
echo "every step worked, in $SECONDS s"
