set -euo pipefail
pids=()
commands=()
device=()
failure=

fail() {
    echo "error: $*" >&2
    exit 2
}

# Sets this node's address and interface: those from which it reaches the head.
find_network() {
    [ -n "$head" ] || fail "Give the address of the first node of this node's group."
    local name=$head
    if [[ ! $head =~ ^[0-9.]+$|: ]]; then
        head=$(getent ahosts -- "$name" | awk 'NR == 1 { print $1 }') ||
            fail "The head $name does not resolve. Give its IP address."
        [[ $head != 127.* || $name = localhost ]] ||
            fail "The head $name means $head here. Give its IP address."
    fi
    address=${VLLM_HOST_IP:-$(ip -o route get "$head" | sed -n 's/.* src \([^ ]*\).*/\1/p')} ||
        fail "Found no route to $head. Set VLLM_HOST_IP and GLOO_SOCKET_IFNAME."
    [[ $address != 127.* || $head = 127.* ]] ||
        fail "VLLM_HOST_IP is $address, which other nodes cannot reach. Unset it."
    interface=$(ip -o address show to "$address" 2>/dev/null | awk 'NR == 1 { print $2 }') || true
    interface=${interface:-${GLOO_SOCKET_IFNAME:-}}
    [ -n "$interface" ] || fail "Found no interface with $address. Set GLOO_SOCKET_IFNAME."
}

# claim VARIABLE ID...: these ids, unless a scheduler has given the job other devices.
claim() {
    local variable=$1 listed=${!1:-} allowed id place=0 own=yes
    shift
    read -ra allowed <<<"${listed//,/ }"
    if [ -n "$listed" ]; then
        [[ ${#allowed[@]} -ge $# && $listed != -* ]] ||
            fail "This node needs $# device(s), and $variable=$listed allows fewer."
        for id; do [[ " ${allowed[*]} " = *" $id "* ]] || own=; done
    fi
    for id; do
        if [ -n "$own" ]; then device[id]=$id; else device[id]=${allowed[place++]}; fi
    done
}

# start [VARIABLE=ID,ID...] COMMAND...
start() {
    local id ids names=
    if [[ $1 = *_VISIBLE_DEVICES=* ]]; then
        ids=${1#*=}
        for id in ${ids//,/ }; do names+=,${device[id]}; done
        set -- "${1%%=*}=${names#,}" "${@:2}"
    fi
    env "$@" </dev/null &
    pids+=($!)
    while [[ $1 = *=* ]]; do shift; done
    commands[$!]="$1 $2"
    trap stop EXIT
    trap 'exit 0' INT TERM HUP
}

stop() {
    local deadline=$((SECONDS + 30))
    trap '' INT TERM HUP
    kill "${pids[@]}" 2>/dev/null || true
    while [[ -n $(jobs -rp) && $SECONDS -lt $deadline ]]; do sleep 0.2; done
    kill -KILL $(jobs -rp) 2>/dev/null || true
    wait
    [ -z "$failure" ] || echo "error: $failure" >&2
}

# Succeeds if it has started anything. A process that ends fails the script, and stops the others.
running() {
    local pid status=0
    for pid in "${pids[@]}"; do
        if ! kill -0 "$pid" 2>/dev/null; then
            wait "$pid" || status=$?
            failure="${commands[pid]} ended with status $status, though nobody asked it to."
            exit $((status ? status : 1))
        fi
    done
    [ ${#pids[@]} -gt 0 ]
}
