"""The catalogue of devices, and users' own device files."""

import difflib
import json
import re
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Self

import psutil
from pydantic import BaseModel, ConfigDict, Field, model_validator

from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.hardware.records import Backend
from hwplugin.topology.files import read_json, validated

CATALOGUE_FILE = Path(__file__).with_name("devices.json")
DEVICE_FILE = "a device file in JSON, with the keys of an entry of `hwplugin devices --json`"
GIB = 1 << 30
PCIE_4_GB_PER_S = 32.0
ETHERNET_100G_GB_PER_S = 12.5
# Other names of the catalogue's devices.
ALIASES = MappingProxyType(
    {
        "a6000": "rtx-a6000",
        "ascend-910b3": "ascend-910b",
        "gb10": "dgx-spark",
        "h20-3e": "h20-141gb",
    }
)

# Strict, or `true` would pass for 1. The upper bounds catch bytes given for GiB or GB.
Figure = Annotated[float, Field(gt=0, lt=1e6, allow_inf_nan=False, strict=True)]
Count = Annotated[int, Field(gt=0, le=1024, strict=True)]


class Device(BaseModel):
    """Link speeds are for one device, in one direction."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(min_length=1)
    backend: Backend
    chip: str | None = None  # one of the backend's; by default, its first
    memory_gib: Figure  # what torch reports as the total, which is below the label
    memory_gb_per_s: Figure
    tflops: Figure  # dense bf16
    capability: Annotated[int, Field(ge=50, le=999, strict=True)] | None = None  # 9.0 is 90
    devices_per_node: Count = 8
    island_size: Count = 1  # devices joined by NVLink or HCCS
    island_gb_per_s: Figure = PCIE_4_GB_PER_S  # equals pcie_gb_per_s where there is no island
    pcie_gb_per_s: Figure = PCIE_4_GB_PER_S
    network_gb_per_s: Figure = ETHERNET_100G_GB_PER_S
    sources: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_figures_that_go_together(self) -> Self:
        record = RECORDS[self.backend]
        if record.has_vllms_kernels != (self.capability is not None):
            raise ValueError("a cuda device, and no other, needs a capability such as 90")
        chips = [chip.name for chip in record.chips]
        if self.chip is not None and self.chip not in chips:
            raise ValueError(f"the chip of a {self.backend} device is {' or '.join(chips)}")
        if self.island_size > 1 and "island_gb_per_s" not in self.model_fields_set:
            raise ValueError("an island_size above 1 needs island_gb_per_s")
        return self


def catalogue() -> tuple[Device, ...]:
    # Only host's entry leaves its memory out.
    this_machine = {"memory_gib": round(psutil.virtual_memory().total / GIB, 2)}
    entries = json.loads(CATALOGUE_FILE.read_bytes())
    return tuple(Device.model_validate(this_machine | entry) for entry in entries)


def find_device(name_or_file: str) -> Device:
    devices = {device.name: device for device in catalogue()}
    name = name_or_file.strip().lower()
    if device := devices.get(ALIASES.get(name, name)):
        return device
    path = Path(name_or_file)
    if name.endswith(".json") or "/" in name or _is_file(path):
        content = {"name": path.stem} | read_json(path, DEVICE_FILE)
        if content.get("island_size", 1) == 1 and "pcie_gb_per_s" in content:
            content.setdefault("island_gb_per_s", content["pcie_gb_per_s"])
        return validated(Device, content, path, DEVICE_FILE)
    if not any(known.endswith(f"-{name}") for known in devices):
        _refuse_other_chip(name_or_file.strip())
    close = [known for known in devices if name and name in known]
    close = close or difflib.get_close_matches(name, devices, n=1)
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    raise BadInputError(
        f"There is no device named {name_or_file!r}.",
        f"{hint}Name one of {', '.join(devices)}, or a device file in JSON.",
    )


def _refuse_other_chip(name: str) -> None:
    """So that nobody is offered a chip with a similar name, which we serve and theirs is not."""
    for record in RECORDS.values():
        pattern = rf"(?:{record.name}[-_ ]?)?(?=\d)(?:{record.refused_tool_names})"
        if record.refused_tool_names and re.fullmatch(pattern, name, re.IGNORECASE):
            refusal = record.refusal_of_chip(name)
            raise BadInputError(f"This device is not supported. {refusal.cause}", refusal.remedy)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name that is too long
        return False
