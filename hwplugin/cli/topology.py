"""`hwplugin topology`: how one node's devices are linked."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hwplugin.cli.output import JsonFlag, print_json, print_table
from hwplugin.topology.machines.fabric import Fabric, Groups
from hwplugin.topology.machines.smi import live_fabric, read_fabric

UNKNOWN = "not in this output"


def topology(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="Output of `nvidia-smi topo -m`, `npu-smi info -t topo` or `npu-smi info`; "
            "- for stdin. Without it, this machine is read.",
            readable=False,
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show which devices share an NVLink or HCCS island, a NUMA node or a PCIe switch."""
    fabric = live_fabric() if file is None else read_fabric(file)
    if as_json:
        derived = {"islands": fabric.islands or (), "device_order": fabric.device_order()}
        print_json({"device_count": len(fabric.devices)} | asdict(fabric) | derived)
    else:
        print_table(
            f"{len(fabric.devices)} {fabric.vendor} device(s)", ("", "found"), _rows(fabric)
        )
    for warning in fabric.warnings:
        print(f"warning: {warning}", file=sys.stderr)


def _rows(fabric: Fabric) -> list[tuple[str, object]]:
    rows = {
        "chip": fabric.chip,
        "memory, MiB": ", ".join(map(str, dict.fromkeys(fabric.memory_mib))),
        "NVLink or HCCS islands": UNKNOWN
        if fabric.islands is None
        else _text(fabric.islands) or "none",
        "NUMA groups": _text(fabric.numa_groups) or UNKNOWN,
        "on one switch or card": _text(fabric.switch_groups),
        "links": ", ".join(fabric.link_kinds),
        "NICs": fabric.nic_count,
        "order for ranks": ",".join(map(str, fabric.device_order())),
    }
    return [(name, value) for name, value in rows.items() if value]


def _text(groups: Groups) -> str:
    return " ".join(f"[{','.join(map(str, group))}]" for group in groups)
