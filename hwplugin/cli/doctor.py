"""`hwplugin doctor`: what is wrong with this installation, if anything."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json
from hwplugin.diagnostics.finding import Status
from hwplugin.diagnostics.installation.doctor import DEFAULT_SECONDS, Doctor
from hwplugin.diagnostics.installation.report import bug_report, format_finding
from hwplugin.errors import BadInputError


def doctor(
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for each probe.")] = DEFAULT_SECONDS,
    as_json: JsonFlag = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write what a bug report needs to this file."),
    ] = None,
) -> None:
    """Check versions, devices, plugins, limits and settings. The output is safe to share."""
    if report:
        _write(report, "")  # a bad path should not cost the wait for the probes
    findings = []
    for finding in Doctor(timeout).examine():
        findings.append(finding)
        if not as_json:
            print(format_finding(finding), flush=True)
    failures = sum(finding.status is Status.FAILED for finding in findings)
    if as_json:
        print_json({"ok": not failures, "checks": [asdict(finding) for finding in findings]})
    else:
        print(f"{failures} check(s) failed." if failures else "No check failed.")
    if report:
        _write(report, bug_report(findings))
        print(f"The report is in {report}. Read it before you share it.", file=sys.stderr)
    if failures:
        raise typer.Exit(EXIT_FAILED)


def _write(report: Path, text: str) -> None:
    try:
        # A variable may hold bytes that are not text.
        report.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadInputError(
            f"The report cannot be written to {report}: {error.strerror}.",
            "Give --report another file.",
        ) from None
