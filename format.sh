#!/usr/bin/env bash
# `bash format.sh` formats the code and then checks it. `bash format.sh ci` only checks.
set -euo pipefail
cd "$(dirname "$0")"
if [ -z "${VIRTUAL_ENV:-}" ] && [ -d .venv/bin ]; then
    PATH="$PWD/.venv/bin:$PATH"
fi

case "${1:-}" in
    "")
        ruff check --fix-only --quiet .
        ruff format .
        ;;
    ci) ruff format --check . ;;
    *)
        echo "usage: bash format.sh [ci]" >&2
        exit 2
        ;;
esac
ruff check .
mypy
lint-imports --no-logo
pymarkdown scan README.md docs
