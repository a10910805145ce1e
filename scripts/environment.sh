# Sourced by the other scripts: creates .venv if needed, installs the checkout and activates it.
# $1 is the list of extras, such as "[dev]".

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$checkout/.venv"

if [ ! -x "$venv/bin/uv" ]; then
    # --clear, in case an earlier attempt stopped half-way.
    "${PYTHON:-python3}" -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet uv
fi
export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH"
# Without bytecode, each of vLLM's processes takes far longer to start.
(cd "$checkout" && uv pip install --quiet --compile-bytecode --editable ".${1:-}")
