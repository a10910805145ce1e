"""Whether vLLM's extensions hold machine code of an operator for a card."""

import functools
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import triton

EXTENSIONS = ("_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so")
# Part of the name of an operator's kernels, where that is not the operator's own.
KERNELS = {
    "cutlass_scaled_mm": "cutlass_3x_gemm_fp8_blockwise",
    "direct_dcp_a2a_lse_reduce": "wait_lse_combine_kernel",
    "marlin_gemm": "marlin6Marlin",
    "moe_wna16_marlin_gemm": "marlin_moe_wna16",
    "per_token_group_fp8_quant": "per_token_group_quant_8bit",
    "scaled_fp4_quant": "cvt_fp16_to_fp4",
    "silu_and_mul": "act_and_mul_kernel",
}


@functools.cache
def symbols_for(card):
    """Code runs on later cards of its major version too."""
    folder, found = Path(find_spec("vllm").origin).parent, []
    for extension in EXTENSIONS:
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-elf-symbols", folder / extension]
        parts = re.split(r"arch = sm_(\d+)", subprocess.check_output(command, text=True))
        found += zip(parts[1::2], parts[2::2], strict=True)
    return [symbols for target, symbols in found if card // 10 * 10 <= int(target) <= card]


def is_built(operator, card):
    library, name = operator.split(".")[0].split("::")
    if library in ("flashinfer", "cute"):  # they compile for the card that they find
        return True
    return any(KERNELS.get(name, name) in symbols for symbols in symbols_for(card))
