"""`hwplugin bench mla`: the speed and the resources of the MLA kernels."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hwplugin.bench.kernel.grid import FAMILIES, KV_DTYPES, TARGETS, choose_grid
from hwplugin.cli.bench_plot import PlotFlag, save_plot
from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json, print_table

_MIB = 1 << 20
_SHAPE_KEYS = ("kv_dtype", "heads", "query_len", "batch", "context")
_SHAPE_HEADERS = ("cache", "heads", "tokens", "batch", "context")
_VERDICTS = ((True, "met"), (False, "missed"), (None, "not measured"))


def _axis(flag: str, meaning: str) -> Any:
    return typer.Option(flag, help=f"{meaning} Repeat it for several.", show_default=False)


def mla(
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Report resources instead; needs no GPU.")
    ] = False,
    kv_dtypes: Annotated[
        list[str] | None, _axis("--kv-dtype", f"Cache format: {', '.join(KV_DTYPES)}.")
    ] = None,
    heads: Annotated[list[int] | None, _axis("--heads", "Query heads.")] = None,
    query_lens: Annotated[list[int] | None, _axis("--query-len", "Query tokens.")] = None,
    batches: Annotated[list[int] | None, _axis("--batch", "Requests to time.")] = None,
    contexts: Annotated[list[int] | None, _axis("--context", "Context to time.")] = None,
    targets: Annotated[
        list[str] | None, _axis("--target", f"Card to compile for: {', '.join(TARGETS)}.")
    ] = None,
    families: Annotated[
        list[str] | None, _axis("--family", f"Kernels: {', '.join(FAMILIES)}.")
    ] = None,
    page_size: Annotated[
        int | None, typer.Option(help="Tokens per page; 64 for timing and 16 for compiling.")
    ] = None,
    no_vllm: Annotated[bool, typer.Option("--no-vllm", help="Leave out vLLM's kernels.")] = False,
    plot: PlotFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the dense and sparse MLA kernels beside vLLM's kernels and a device copy."""
    grid = choose_grid(
        compile_only,
        kv_dtypes=kv_dtypes,
        heads=heads,
        query_lens=query_lens,
        batches=batches,
        contexts=contexts,
        targets=targets,
        families=families,
        page_size=page_size,
    )
    from hwplugin.bench.mla import run  # imports torch and Triton

    report = run(grid, compile_only, with_rivals=not no_vllm)
    if as_json:
        print_json(report)
    elif compile_only:
        _print_resources("hwplugin", report["kernels"])
        _print_resources("vLLM's TRITON_MLA", report["stock_kernels"])
    else:
        _print_timings(report)
    if plot:
        (_plot_resources if compile_only else plot_timings)(plot, report)
    for label, key in (("note", "notes"), ("error", "problems")):
        for message in report.get(key, ()):
            print(f"{label}: {message}", file=sys.stderr)
    if report.get("problems"):
        raise typer.Exit(EXIT_FAILED)


def _plot_resources(path: Path, report: dict[str, Any]) -> None:
    points = (
        (f"{x['name']}, {x['target']}", x["kv_dtype"], x["shared_bytes"] / x["shared_limit_bytes"])
        for x in report["kernels"]
        if "error" not in x
    )
    save_plot(path, "MLA kernels", "shared memory over the card's limit", points, mark=1)


def plot_timings(path: Path, report: dict[str, Any]) -> None:
    points = (
        (" ".join(str(row[key]) for key in ("family", *_SHAPE_KEYS)), rival, speedup)
        for row in report["results"]
        for rival, speedup in row["speedup"].items()
    )
    title = f"MLA decode on {report['device']}, by {', '.join(_SHAPE_HEADERS)}"
    save_plot(path, title, "our speed over the other's", points, mark=1)


def _print_resources(title: str, kernels: list[dict[str, Any]]) -> None:
    headers = ("target", "cache", "heads x tokens", "regs", "shared B", "spill B", "scratch MiB")
    for name in dict.fromkeys(kernel["name"] for kernel in kernels):
        rows = (_resource_cells(kernel) for kernel in kernels if kernel["name"] == name)
        print_table(f"{title}: {name}", headers, rows)


def _resource_cells(kernel: dict[str, Any]) -> tuple[object, ...]:
    if "error" in kernel:
        used: tuple[object, ...] = ("", "does not compile", "")
    else:
        over = " (too much)" if kernel["shared_bytes"] > kernel["shared_limit_bytes"] else ""
        used = (kernel["registers"], f"{kernel['shared_bytes']:,}{over}", kernel["spill_bytes"])
    queries = f"{kernel['heads']} x {kernel['query_len']}"
    scratch = f"{kernel['scratch_bytes'] / _MIB:,.1f}"
    return (kernel["target"], kernel["kv_dtype"], queries, *used, scratch)


def _print_timings(report: dict[str, Any]) -> None:
    rows = []
    for result in report["results"]:
        shape = " ".join(str(result[key]) for key in _SHAPE_KEYS)
        for name, time in result["microseconds"].items():
            figures = (result[key].get(name) for key in ("gb_per_s", "tflops", "speedup"))
            rows.append((shape, name, _figure(time), *map(_figure, figures)))
            shape = ""
    headers = (" ".join(_SHAPE_HEADERS), "kernel", "us", "GB/s", "TFLOPS", "ours / it")
    print_table(f"MLA decode on {report['device']}", headers, rows)

    gaps = [(row, row["family"], row["reason"]) for row in report["skipped"]]
    gaps += [(row, *failure) for row in report["results"] for failure in row["failures"].items()]
    if gaps:
        print_table(
            "Not timed",
            (headers[0], "kernel", "why"),
            ((" ".join(str(row[key]) for key in _SHAPE_KEYS), *why) for row, *why in gaps),
        )
    print_table(
        "Targets",
        ("target", "verdict", "shapes met", "worst", "median"),
        (
            (
                target["target"],
                dict(_VERDICTS)[target["met"]],
                f"{target['shapes_met']} of {target['shapes']}",
                _figure(target["worst"]),
                _figure(target["median"]),
            )
            for target in report["targets"]
        ),
    )


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
