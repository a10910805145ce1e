"""Keeps a step of one token away from vLLM's sequence-parallel MoE, which gets it wrong.

Its DeepSeek layers tell a rank's share of the tokens from all of them by their number, and for one
token both are one. A compiled model is traced with many tokens, and so escapes.
"""

from typing import Any

from vllm.config import CompilationMode
from vllm.v1.worker.gpu import dp_utils

SMALLEST_UNAMBIGUOUS_STEP = 2


def size_step(
    cudagraph_manager: Any, num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any
) -> Any:
    """Takes the place of vLLM's `dispatch_cg_and_sync_dp`. The runner pads to what it returns."""
    if num_tokens == 1 and cudagraph_manager is not None:
        config = cudagraph_manager.vllm_config
        is_compiled = config.compilation_config.mode != CompilationMode.NONE
        if config.parallel_config.use_sequence_parallel_moe and not is_compiled:
            num_tokens = SMALLEST_UNAMBIGUOUS_STEP
    return dp_utils.dispatch_cg_and_sync_dp(
        cudagraph_manager, num_reqs, num_tokens, *args, **kwargs
    )
