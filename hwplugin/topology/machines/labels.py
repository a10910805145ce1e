"""Output that srun, pdsh or mpirun gathered, with each node's or task's label on its lines."""

import re
from collections.abc import Sequence

_LABEL = re.compile(r"\s*+([^\s|]{1,80}:|\[[^\]|]{1,80}\]:?)(.*)")
# The start of a device's row, in a link matrix or in `npu-smi info`.
_ROW = r"(?:(?:GPU|NPU|Phy-ID)\d{1,4}\s++X\s|\|\s*+\d{1,4}[\s|]++(?:Ascend)?\d{3})"
_BARE_ROW = re.compile(rf"\s*+{_ROW}")
_PREFIXED_ROW = re.compile(rf"\s*+[^\s|].{{0,200}}?{_ROW}")


def by_label(lines: Sequence[str]) -> dict[str, list[str]]:
    """The lines of each label that has a table, without the label. Empty for plain output."""
    found: dict[str, list[str]] = {}
    for match in filter(None, map(_LABEL.match, lines)):
        found.setdefault(match[1].strip("[]:"), []).append(match[2])
    return {label: own for label, own in found.items() if any(map(_BARE_ROW.match, own))}


def has_prefixed_rows(lines: Sequence[str]) -> bool:
    return any(map(_PREFIXED_ROW.match, lines)) and not any(map(_BARE_ROW.match, lines))
