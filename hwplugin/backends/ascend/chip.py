"""Which Ascend chip this process serves on."""

import functools

import torch_npu

from hwplugin.hardware.ascend import RECORD
from hwplugin.hardware.records import Chip
from hwplugin.topology.machines.smi import installed_chip


def chip_in_use() -> Chip:
    """A process that has not opened a device goes by npu-smi, so that it can still fork."""
    return _opened_chip() if torch_npu.npu.is_initialized() else installed_chip(RECORD.name)


def lack_of(operator: str) -> str | None:
    """An objection, if the chip does not have this operator."""
    chip = chip_in_use()
    return f"the {chip.name} has no {operator}" if operator in chip.lacks else None


@functools.cache
def _opened_chip() -> Chip:
    soc = torch_npu.npu.get_soc_version()
    for chip in RECORD.chips:
        if soc in chip.soc_versions:
            return chip
    raise RECORD.refusal_of_chip(f"{torch_npu.npu.get_device_name()} (SoC {soc})")
