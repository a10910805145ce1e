#!/usr/bin/env bash
# Sets up .venv, then runs `vllm serve` with these arguments.
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""
exec vllm serve "$@"
