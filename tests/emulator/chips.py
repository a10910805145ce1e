"""The families of chip that the emulator tells apart."""

import enum
import functools
import re

from tests.emulator.runtime import library


class Chip(enum.Enum):
    """Each value matches the names that CANN gives to the family's members."""

    A2 = r"Ascend910B\d"
    A3 = r"Ascend910_93"
    ASCEND_310P = r"Ascend310P"
    ASCEND_950 = r"Ascend950"


A2, A3, ASCEND_310P, ASCEND_950 = Chip
ALL = tuple(Chip)


def current():
    """None for a chip of any other family."""
    return _family(name())


def is_310p():
    return current() is ASCEND_310P


def name():
    return library.aclrtGetSocName().decode()


@functools.cache
def _family(soc):
    return next((chip for chip in Chip if re.match(chip.value, soc)), None)
