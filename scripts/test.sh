#!/usr/bin/env bash
# Sets up .venv, then runs pytest with these arguments.
set -euo pipefail
source "$(dirname "$0")/environment.sh" "[dev]"
cd "$checkout"
exec pytest "$@"
