"""`hwplugin patches`: all that the plugin installs into vLLM and torch."""

from dataclasses import asdict
from typing import Any

from hwplugin.cli.output import JsonFlag, print_json, print_table
from hwplugin.patch import catalogue, worker
from hwplugin.patch.registry import Patch, Phase, Registration


def patches(as_json: JsonFlag = False) -> None:
    """List the patches, and the classes registered through vLLM's own hooks."""
    patched = [_describe(patch) for patch in catalogue.PATCHES]
    registered = [
        {**_describe(registration), "phase": phase}
        for phase, registrations in (
            (Phase.PLATFORM, catalogue.ATTENTION_BACKENDS),
            (Phase.WORKER, (*worker.KERNEL_TABLES, *catalogue.LAYERS, *catalogue.LINEAR_KERNELS)),
        )
        for registration in registrations
    ]
    if as_json:
        print_json({"patches": patched, "registrations": registered})
        return
    print_table(
        "Patches",
        ("name", "applies to", "target and reason"),
        (
            (
                patch["name"],
                _applies_to(patch),
                f"{patch['target']}\n{patch['reason']} It can go when {patch['removable_when']}",
            )
            for patch in patched
        ),
    )
    print_table(
        "Registered through vLLM's hooks",
        ("name", "applies to", "ours"),
        ((entry["name"], _applies_to(entry), entry["path"]) for entry in registered),
    )


def _describe(record: Patch | Registration) -> dict[str, Any]:
    return {**asdict(record), "backends": sorted(record.backends)}


def _applies_to(record: dict[str, Any]) -> str:
    return f"{', '.join(record['backends'])} ({record['phase']})"
