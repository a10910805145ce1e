# Sourced by the other scripts: creates .venv if needed, installs the checkout and activates it.
# $1 is the list of extras, such as "[dev]". Progress goes to stderr, and stdout stays the caller's.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$checkout/.venv"
progress_seconds=10

# Announces $1, runs the other arguments, and reports the time while they run. Installers print
# nothing for minutes while they unpack a large wheel or compile bytecode.
with_progress() {
    local task=$1 started=$SECONDS status=0 ticker
    shift
    echo "hwplugin: $task" >&2
    (
        # Ctrl-C does not reach a background job, so it watches for the script's end itself.
        while sleep "$progress_seconds" 2>/dev/null && kill -0 $$ 2>/dev/null; do
            echo "hwplugin: still working after $((SECONDS - started)) s" >&2
        done
    ) >/dev/null &
    ticker=$!
    "$@" >&2 || status=$?
    kill "$ticker" 2>/dev/null || true
    wait "$ticker" 2>/dev/null || true
    return "$status"
}

if [ ! -x "$venv/bin/uv" ]; then
    # --clear, in case an earlier attempt stopped half-way.
    with_progress "creating $venv" "${PYTHON:-python3}" -m venv --clear "$venv"
    with_progress "installing the installer, uv" "$venv/bin/python" -m pip install --quiet uv
fi
export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH"
# Without bytecode, each of vLLM's processes takes far longer to start. uv's progress bars would
# overwrite our lines, and without them it names each large download instead.
(
    cd "$checkout" &&
        with_progress "installing hwplugin and vLLM, which takes some minutes the first time" \
            uv pip install --no-progress --compile-bytecode --editable ".${1:-}"
)
