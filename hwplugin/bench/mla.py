"""The MLA kernels' benchmark. `python -m hwplugin.bench.mla` needs only torch and Triton."""

import argparse
import contextlib
import json
import sys
from typing import Any

from hwplugin.bench.kernel.compile import compile_report
from hwplugin.bench.kernel.grid import Grid, choose_grid
from hwplugin.bench.kernel.timing import timing_report
from hwplugin.errors import BadInputError, HwpluginError
from hwplugin.kernels.mla.decode import HEAD_SHAPES, supports_shape


def run(grid: Grid, compile_only: bool, with_rivals: bool) -> dict[str, Any]:
    """Progress, and anything that a library prints, goes to stderr."""
    if not supports_shape(grid.latent_dim, grid.rope_dim):
        raise BadInputError(
            f"There is no kernel for latent {grid.latent_dim} + rope {grid.rope_dim}.",
            f"Choose (latent, rope) from {HEAD_SHAPES}.",
        )
    measure = compile_report if compile_only else timing_report
    with contextlib.redirect_stdout(sys.stderr):
        return measure(grid, with_rivals, print)


def main() -> int:
    parser = argparse.ArgumentParser(description="`hwplugin bench mla --json`, without its CLI.")
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--no-vllm", action="store_false", dest="with_rivals")
    parser.add_argument("--json", action="store_true", help="the only output format here")
    for flag in ("--page-size", "--latent-dim", "--rope-dim"):
        parser.add_argument(flag, type=int)
    for flag, name, kind in (
        ("--kv-dtype", "kv_dtypes", str),
        ("--heads", "heads", int),
        ("--query-len", "query_lens", int),
        ("--batch", "batches", int),
        ("--context", "contexts", int),
        ("--target", "targets", str),
        ("--family", "families", str),
    ):
        parser.add_argument(flag, dest=name, type=kind, action="append")
    flags = vars(parser.parse_args())
    del flags["json"]
    with_rivals = flags.pop("with_rivals")
    try:
        report = run(choose_grid(**flags), flags["compile_only"], with_rivals)
    except HwpluginError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInputError) else 1
    print(json.dumps(report, indent=2))
    return 1 if report.get("problems") else 0


if __name__ == "__main__":
    sys.exit(main())
