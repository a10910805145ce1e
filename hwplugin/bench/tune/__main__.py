"""`python -m hwplugin.bench.tune` is `hwplugin tune` without the other commands' dependencies."""

import argparse
import sys
from pathlib import Path

from hwplugin.bench.tune.options import DEFAULT_SECONDS, HELP, Options
from hwplugin.errors import BadInputError, HwpluginError


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m hwplugin.bench.tune", description="Check, tune and time our kernels on this GPU."
    )
    parser.add_argument("--out", type=Path, metavar="FOLDER", help=HELP["out"])
    parser.add_argument("--rivals", type=Path, metavar="FOLDER", help=HELP["rivals"])
    parser.add_argument("--seconds", type=int, default=DEFAULT_SECONDS, help=HELP["seconds"])
    parser.add_argument("--interpret", action="store_true", help=HELP["interpret"])
    parser.add_argument("--json", action="store_true", help="Print the JSON file's content.")
    flags = parser.parse_args()
    try:
        options = Options(flags.out, flags.rivals, flags.seconds, flags.interpret)
        from hwplugin.bench.tune.command import run_command  # imports torch and Triton

        return run_command(options, flags.json)
    except HwpluginError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInputError) else 1


if __name__ == "__main__":
    sys.exit(main())
