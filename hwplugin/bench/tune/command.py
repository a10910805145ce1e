"""One whole run, as both `hwplugin tune` and `python -m hwplugin.bench.tune` make it."""

import json
import signal
from collections.abc import Iterator
from pathlib import Path

import torch

from hwplugin.bench.kernel import rival_folder
from hwplugin.bench.tune.options import Options
from hwplugin.bench.tune.report import Report
from hwplugin.bench.tune.stages import Tuner
from hwplugin.bench.tune.subject import Subject
from hwplugin.errors import UnsupportedError
from hwplugin.kernels.mla.decode import MIN_CAPABILITY
from hwplugin.kernels.mla.tiling import card_of
from hwplugin.kernels.mla.tune_file import card_name
from hwplugin.kernels.native import cache_folder

EXIT_INTERRUPTED = 130
# Few items take this long, even with a new process and a cold compile.
SUSPECT_SECONDS = 30


def run_command(options: Options, as_json: bool) -> int:
    """The exit status. Progress goes to stderr."""
    if options.rivals:
        rival_folder.require_prepared(options.rivals)
    device = _device(options)
    subject = Subject(device, card_of(device))
    folder = options.out.expanduser().absolute() if options.out else cache_folder()
    report = Report(folder, card_name(device), subject.card)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        Tuner(options, subject, report).run()
        status = int(bool(report.findings.failures))
    except KeyboardInterrupt:
        report.save()
        status = EXIT_INTERRUPTED
    if as_json:
        print(json.dumps(report.content(), indent=2))
    else:
        print("\n".join(summary(report, options.out)))
    return status


def _device(options: Options) -> torch.device:
    if options.interpret:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnsupportedError(
            "Tuning needs an NVIDIA GPU and there is none here,",
            "so run it on the card that will serve, or add --interpret to try its steps.",
        )
    device = torch.device("cuda", 0)
    if card_of(device).capability < MIN_CAPABILITY:
        raise UnsupportedError(
            f"Our kernels need sm{MIN_CAPABILITY} or later, and {card_name(device)} is older.",
            "It serves with vLLM's kernels, so there is nothing to tune.",
        )
    return device


def summary(report: Report, out: Path | None) -> Iterator[str]:
    findings = report.findings
    yield (
        f"{report.name}: {len(findings.checks)} checks passed, {len(findings.failures)} items "
        f"failed and {len(findings.skipped)} were not reached, in {findings.seconds:.0f} s."
    )
    for failure in findings.failures:
        yield f"failed: {failure['stage']} {failure['item']}: {failure['cause']}"
    for item in findings.skipped:
        if item["ran_seconds"] >= SUSPECT_SECONDS:
            yield (
                f"may have hung: {item['stage']} {item['item']}: its stage ended after it had run "
                f"for {item['ran_seconds']} s. Give more --seconds to find out."
            )
    for row in findings.compiled:
        yield from (f"over a limit: {problem}" for problem in row["problems"])
    for workload, tiling in report.tilings.items():
        yield f"tuned: {workload}: {tiling}"
    for target in report.content()["targets"]:
        verdict = "not measured"
        if target["shapes"]:
            verdict = (
                f"met on {target['shapes_met']} of {target['shapes']} shapes, "
                f"worst {target['worst']:.2f}, median {target['median']:.2f}"
            )
        yield f"target: {target['target']}: {verdict}"
    untimed = {failure for row in findings.results for failure in row["failures"].items()}
    yield from (
        f"note: {name} was not timed on every shape: {why}" for name, why in sorted(untimed)
    )
    yield from (f"note: {note}" for note in findings.notes)
    if findings.skipped:
        yield "note: A second run gets further, since Triton keeps what it compiled."
    usage = "Set HWPLUGIN_CACHE_DIR to its folder" if out else "Start the server again"
    yield f"Wrote {report.path}." + (f" {usage} to use it." if report.tilings else "")
