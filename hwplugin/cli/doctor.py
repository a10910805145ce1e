"""`hwplugin doctor`: what is wrong with this installation, if anything."""

from dataclasses import asdict
from typing import Annotated

import typer

from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json
from hwplugin.diagnostics.finding import Status
from hwplugin.diagnostics.installation.doctor import DEFAULT_SECONDS, Doctor


def doctor(
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for each probe.")] = DEFAULT_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Check versions, devices, plugins, limits and settings. The output is safe to share."""
    findings = []
    for finding in Doctor(timeout).examine():
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:8}{finding.name}: {finding.detail}", flush=True)
            if finding.remedy:
                print(f"{'':8}Remedy: {finding.remedy}")
    failures = sum(finding.status is Status.FAILED for finding in findings)
    if as_json:
        print_json({"ok": not failures, "checks": [asdict(finding) for finding in findings]})
    else:
        print(f"{failures} check(s) failed." if failures else "No check failed.")
    if failures:
        raise typer.Exit(EXIT_FAILED)
