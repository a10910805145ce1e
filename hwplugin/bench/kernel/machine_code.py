"""Reads a kernel's inner loop from the machine code that cuobjdump prints."""

import re

WARP_SIZE = 32

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;")
_BRANCH = re.compile(r"\bBRA\b.*\b0x([0-9a-f]+)$")
_PRODUCT = re.compile(r"\bHG?MMA\b")
_NEVER = "@!PT"
_MATRIX_BYTES = 128  # 8 x 8 values of 16 bits
_MATRICES = {"2": 2, "4": 4}
_LANE_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_WORD_BYTES = 4


def product_loop(dump: str) -> list[str]:
    """The instructions of the shortest loop that uses the tensor cores, if there is one."""
    code = [(int(address, 16), text) for address, text in _INSTRUCTION.findall(dump)]
    loops = []
    for end, text in code:
        if branch := _BRANCH.search(text):
            start = int(branch[1], 16)
            loops.append([line for address, line in code if start <= address <= end])
    return min((loop for loop in loops if any(map(_PRODUCT.search, loop))), key=len, default=[])


def shared_bytes(instruction: str) -> int:
    """What one warp moves to or from shared memory, with every lane counted.

    The operands that Hopper's warp-group product reads by itself are not counted.
    """
    words = instruction.split()
    if words[0] == _NEVER:
        return 0
    name, *options = words[1 if words[0].startswith("@") else 0].split(".")
    if name in ("LDSM", "STSM"):
        return _MATRIX_BYTES * _MATRICES.get(options[-1], 1)
    if name in ("LDS", "STS", "LDGSTS"):
        sizes = (_LANE_BYTES[option] for option in options if option in _LANE_BYTES)
        return WARP_SIZE * next(sizes, _WORD_BYTES)
    return 0
