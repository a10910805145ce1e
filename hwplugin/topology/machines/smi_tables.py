"""Reads the tables that nvidia-smi and npu-smi print, by their words and never by their columns.

Each reader gives None where its table is absent, and raises ValueError where it is damaged.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from hwplugin.topology.machines.fabric import Fabric, Groups

MAX_DEVICES_IN_A_NODE = 1024
ISLAND_LINKS = ("NV", "HCCS", "SIO", "UB")
SWITCH_LINKS = ("PIX", "PXB", "SIO")
ELISIONS = ("...", "…")
CUT_AT_THE_BOTTOM = (
    "`npu-smi info` is cut off before its table of processes, so devices may be missing from its "
    "end. Paste all of it to be sure."
)

# None of these needs a space after it, since a terminal that wraps lines glues cells together.
_DEVICE = re.compile(r"(GPU|NPU|Phy-ID)(\d{1,4})")
_NIC = re.compile(r"NIC\d+|mlx\d_(?:bond_)?\d+")
_LINK = re.compile(r"[\s|]*(X|NV\d+|HCCS_SW|HCCS|SIO|UB_SW|UB|PIX|PXB|PHB|NODE|SYS|SOC|NA)")
_ROW = re.compile(rf"[\s|]*{_DEVICE.pattern}")
_HEADER = re.compile(rf"(?:{_DEVICE.pattern}[\s|]*){{2}}|{_DEVICE.pattern}[\s|]*(CPU Aff|NIC|mlx)")
_AFFINITY = re.compile(r"N/A|\d[\d,-]*")
_CARD_ROW = re.compile(r"\s*\|\s*(\d{1,4})\s+(\w*[A-Za-z][\w-]*)\s*\|\s*(\w*)")
# On a 950 the name has a column of its own, and the second row leaves both columns empty.
_SPLIT_CARD_ROW = re.compile(
    r"\s*\|\s*(\d{1,4})\s*\|\s*(Ascend[\w-]*|\d{3}[A-Z][\w-]*)\s*\|\s*(\w*)"
)
_CHIP_ROW = re.compile(
    r"\s*\|\s*+(?:\d+(?:\s+(\d{1,4}))?|\|)\s*\|\s*([\dA-Fa-f]{4}:[^|]+|NA\s*)\|(.*)"
)
_CARDS_HEADER = re.compile(r"\s*\|\s*NPU(?: ID)?[\s|]+Name\b")
_PROCESSES = re.compile(r"Process id|No running process", re.IGNORECASE)
_MEMORY_TOTAL = re.compile(r"/\s*(\d{1,9})\s*\|")


@dataclass(frozen=True)
class Npu:
    """One device of `npu-smi info`. A container's runtime numbers those listed from 0 again."""

    device: int
    card: int
    chip: str
    health: str
    bus_id: str
    memory_mib: int


@dataclass(frozen=True)
class _Row:
    links: dict[int, str]
    affinity: list[str]  # the CPU list, then the NUMA node, as far as the tool prints them


def read_link_matrix(lines: Sequence[str]) -> Fabric | None:
    starts = [index for index, line in enumerate(lines) if _HEADER.search(line)]
    sections = [lines[start:end] for start, end in pairwise([*starts, len(lines)])]
    fabrics = {_read_section(section) for section in sections if _is_link_matrix(section)}
    if len(fabrics) > 1:
        raise ValueError(f"there are {len(fabrics)} link matrices that differ")
    return next(iter(fabrics), None)


def _is_link_matrix(section: Sequence[str]) -> bool:
    """`nvidia-smi topo -p2p` prints the same frame around other words."""
    rows = (line for line in section[1:] if _ROW.match(line))
    first_row = next(rows, None)
    return first_row is not None and not re.search(r"\b(OK|[CGT]?NS|DR|U)\b", first_row)


def _read_section(section: Sequence[str]) -> Fabric:
    header = section[0]
    columns = _DEVICE.findall(header)
    label, devices = columns[0][0], [int(number) for _, number in columns]
    if len(set(devices)) != len(devices) or len(devices) > MAX_DEVICES_IN_A_NODE:
        raise ValueError("the header of the link matrix repeats a device, or has too many")
    rows: dict[int, _Row] = {}
    for line in section[1:]:
        if (start := _ROW.match(line)) and _LINK.match(line, start.end()):
            row = _read_row(line[start.end() :], int(start[2]), devices, label)
            if rows.setdefault(int(start[2]), row) != row:
                raise ValueError(f"the link matrix has two rows for {label}{start[2]}")
    if len(rows) < len(devices):
        raise ValueError(f"the link matrix has rows for {len(rows)} of its {len(devices)} devices")
    *others, last = (len(rows[device].affinity[:2]) for device in devices)
    if last < min(others, default=0):
        raise ValueError(f"the row of {label}{devices[-1]} is cut short")

    def joined_by(kinds: tuple[str, ...]) -> Groups:
        groups = _groups(devices, lambda one, other: rows[one].links[other].startswith(kinds))
        return tuple(group for group in groups if len(group) > 1)

    return Fabric(
        devices=tuple(devices),
        islands=joined_by(ISLAND_LINKS),
        numa_groups=_numa_groups(rows),
        switch_groups=joined_by(SWITCH_LINKS),
        vendor="nvidia" if label == "GPU" else "ascend",
        link_kinds=tuple(sorted({k for row in rows.values() for k in row.links.values()} - {"X"})),
        nic_count=len(_NIC.findall(header)) if label == "GPU" else None,
        warnings=_gap_warnings(devices),
    )


def _read_row(text: str, device: int, devices: Sequence[int], label: str) -> _Row:
    kinds, position = [], 0
    while cell := _LINK.match(text, position):
        kinds.append(cell[1])
        position = cell.end()
    if len(kinds) < len(devices):
        found = f"{len(kinds)} links that can be read, for {len(devices)} devices"
        raise ValueError(f"the row of {label}{device} has {found}")
    links = dict(zip(devices, kinds, strict=False))  # the NICs' cells follow
    if [other for other, kind in links.items() if kind == "X"] != [device]:
        raise ValueError(f"the row of {label}{device} does not have its X under {label}{device}")
    rest = text[position:].replace("|", " ").split()
    return _Row(links, [cell for cell in rest if _AFFINITY.fullmatch(cell)])


def _numa_groups(rows: dict[int, _Row]) -> Groups:
    """By the NUMA column. Where the tool prints none, one CPU list means one node."""
    column = 1 if any(len(row.affinity) > 1 for row in rows.values()) else 0
    nodes = {device: "".join(row.affinity[column : column + 1]) for device, row in rows.items()}
    if {"", "N/A"} & set(nodes.values()):
        return ()
    return _groups(list(rows), lambda one, other: nodes[one] == nodes[other])


def _groups(devices: Sequence[int], are_joined: Callable[[int, int], bool]) -> Groups:
    """Devices that reach each other, if need be through others, as in a ring of bridges."""
    groups, left = [], sorted(devices)
    while left:
        group = [left.pop(0)]
        for member in group:
            near = {other for other in left if are_joined(member, other)}
            group += near
            left = [other for other in left if other not in near]
        groups.append(tuple(sorted(group)))
    return tuple(groups)


def read_npus(lines: Sequence[str]) -> list[Npu]:
    """`npu-smi info` gives each device two rows. The second numbers the chips of a card."""
    found: dict[int, Npu] = {}
    for line, following in pairwise([*filter(str.strip, lines), ""]):
        if card := _card_row(line):
            chip = _CHIP_ROW.match(following)
            total = chip and _MEMORY_TOTAL.search(chip[3])
            if not chip or not total:
                raise ValueError(f"NPU {card[1]} has no second row with its memory")
            device = int(chip[1] or card[1])
            if device in found:
                raise ValueError(f"`npu-smi info` lists device {device} twice")
            bus_id = chip[2].strip().lower()
            found[device] = Npu(device, int(card[1]), card[2], card[3], bus_id, int(total[1]))
    return [found[device] for device in sorted(found)]


def _card_row(line: str) -> re.Match[str] | None:
    return _CARD_ROW.match(line) or _SPLIT_CARD_ROW.match(line)


def _cut_warnings(lines: Sequence[str], first: Npu) -> tuple[str, ...]:
    """The tool prints a header above its devices, and a table of processes below them."""
    rows = [index for index, line in enumerate(lines) if _card_row(line)]
    if first.device > 0 and not any(map(_CARDS_HEADER.match, lines[: rows[0]])):
        raise ValueError(
            f"`npu-smi info` is cut off at the top: it has no header, and begins at device "
            f"{first.device}"
        )
    return () if any(map(_PROCESSES.search, lines[rows[-1] :])) else (CUT_AT_THE_BOTTOM,)


def read_npu_table(lines: Sequence[str]) -> Fabric | None:
    npus = {npu.device: npu for npu in read_npus(lines)}
    if not npus:
        return None
    devices = list(npus)
    chips = [npu.chip for npu in npus.values()]
    memory = tuple(npu.memory_mib for npu in npus.values())
    same_card = _groups(devices, lambda one, other: npus[one].card == npus[other].card)
    warnings = _gap_warnings(devices)
    if not warnings and any(line.strip(" \t|") in ELISIONS for line in lines):
        warnings += ("A line of dots stands in the text, so devices may be missing.",)
    warnings += _cut_warnings(lines, npus[devices[0]])
    if len(set(chips)) > 1 or len(set(memory)) > 1:
        warnings += (f"The devices differ. Plan for the smallest, with {min(memory)} MiB.",)
    return Fabric(
        devices=tuple(devices),
        switch_groups=tuple(group for group in same_card if len(group) > 1),
        vendor="ascend",
        chip=chips[0],
        memory_mib=memory,
        warnings=warnings,
    )


def _gap_warnings(devices: Sequence[int]) -> tuple[str, ...]:
    if max(devices) - min(devices) < len(devices):
        return ()
    return (
        f"Only devices {', '.join(map(str, devices))} appear. The others were left out of the text "
        "or are hidden from the tool, so the machine may have more.",
    )
