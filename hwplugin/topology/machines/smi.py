"""Gets the output of nvidia-smi or npu-smi, from a file or from the tool, and reads it."""

import contextlib
import functools
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hwplugin.errors import BadInputError, InstallationError, UnsupportedError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.hardware.records import Backend, Chip
from hwplugin.topology.files import STDIN, read_text
from hwplugin.topology.machines.fabric import Fabric
from hwplugin.topology.machines.labels import by_label, has_prefixed_rows
from hwplugin.topology.machines.smi_tables import (
    CUT_AT_THE_BOTTOM,
    read_link_matrix,
    read_npu_table,
)

TOOL_OUTPUT = (
    "a file with the output of `nvidia-smi topo -m`, `npu-smi info -t topo` or `npu-smi info`"
)
TOOL_SECONDS = 30
# Each tool's arguments: the first set must work, and the others add to it where they do.
TOOLS = (
    ("nvidia-smi", (("topo", "-m"),)),
    ("npu-smi", (("info",), ("info", "-t", "topo"))),
)
# A paste often loses the escape character and keeps the rest of the code.
_TERMINAL_CODE = re.compile(r"(?:\x1b|\^\[|\ufffd)?\[[\d;]*m")
_QUOTING = re.compile(r"^[ \t>#]+|`+", re.MULTILINE)


def read_fabric(path: Path) -> Fabric:
    """A path of - stands for stdin."""
    path = STDIN if str(path) == "-" else path
    return parse_fabric(read_text(path, TOOL_OUTPUT), source=path)


def parse_fabric(text: str, source: object) -> Fabric:
    lines = _QUOTING.sub(" ", _TERMINAL_CODE.sub("", text)).splitlines()
    if labelled := by_label(lines):
        return _of_equal_nodes(labelled, source)
    if has_prefixed_rows(lines):
        raise BadInputError(
            f"In {source}, the lines of the table have a prefix, such as a log's time.",
            "Remove it from each line. A label such as `0:` or `node1:` may stay.",
        )
    return _of_one_node(lines, source)


def _of_equal_nodes(labelled: Mapping[str, Sequence[str]], source: object) -> Fabric:
    fabrics = {
        _of_one_node(lines, f"the lines of {source} with the prefix {label}"): label
        for label, lines in labelled.items()
    }
    if len(fabrics) > 1:
        one, other, *_ = fabrics.values()
        raise BadInputError(
            f"In {source}, the lines with the prefixes {one} and {other} show unlike machines.",
            "Keep the lines of one, since the planner takes all nodes to be equal.",
        )
    return next(iter(fabrics))


def _of_one_node(lines: Sequence[str], source: object) -> Fabric:
    try:
        links, cards = read_link_matrix(lines), read_npu_table(lines)
    except ValueError as error:
        remedy = "Paste one machine's output, whole and with its lines unbroken."
        raise BadInputError(f"In {source}, {error}.", remedy) from None
    if links and cards:
        return _combine(links, cards)
    if found := links or cards:
        return found
    raise BadInputError(
        f"{source} holds no table of devices in UTF-8 text.", f"Name {TOOL_OUTPUT}."
    )


def _combine(links: Fabric, cards: Fabric) -> Fabric:
    if (links.vendor, len(links.devices)) == (cards.vendor, len(cards.devices)):
        # The matrix shows that no device is missing.
        warnings = tuple(one for one in links.warnings + cards.warnings if one != CUT_AT_THE_BOTTOM)
        return replace(links, chip=cards.chip, memory_mib=cards.memory_mib, warnings=warnings)
    mismatch = (
        f"The link matrix has {len(links.devices)} {links.vendor} devices, and `npu-smi info` "
        f"lists {len(cards.devices)}. Only the matrix was used."
    )
    return replace(links, warnings=(*links.warnings, mismatch))


def live_fabric() -> Fabric:
    for tool, (required, *optional) in TOOLS:
        if shutil.which(tool):
            outputs = [_run(tool, required)]
            for arguments in optional:
                with contextlib.suppress(InstallationError):  # not every NPU has a link matrix
                    outputs.append(_run(tool, arguments))
            return parse_fabric("\n".join(outputs), source=f"the output of {tool}")
    raise UnsupportedError(
        "This machine shows no accelerator: neither nvidia-smi nor npu-smi is on PATH.",
        f"To read another machine, name {TOOL_OUTPUT}.",
    )


@functools.cache
def installed_chip(backend: Backend) -> Chip:
    """By the vendor's tool, since a process that has opened a device cannot fork its workers.

    Where the tool does not say, this is the backend's first chip, and a worker looks again.
    """
    record = RECORDS[backend]
    name = ""
    if record.chip_listing:
        tool, *arguments = record.chip_listing
        with contextlib.suppress(InstallationError, BadInputError):
            name = parse_fabric(_run(tool, tuple(arguments)), source=tool).chip or ""
    if record.refuses_chip_called(name):
        raise record.refusal_of_chip(name)
    return record.chip_called(name) or record.chip()


def _run(tool: str, arguments: tuple[str, ...]) -> str:
    command = [tool, *arguments]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TOOL_SECONDS
        )
    except subprocess.TimeoutExpired:
        fault = f"no answer in {TOOL_SECONDS} seconds"
    except OSError as error:
        fault = str(error.strerror)
    else:
        if result.returncode == 0:
            return result.stdout
        said = (result.stderr + result.stdout).strip().partition("\n")[0]
        fault = said.rstrip(".") or f"exit status {result.returncode}"
    raise InstallationError(
        f"`{' '.join(command)}` failed: {fault}.",
        "Repair the driver, or name a file with that command's output.",
    )
