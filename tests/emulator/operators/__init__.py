"""CPU references and contracts for torch_npu's own operators.

Sources, as the rules cite them:
- "page": the operator's page in Ascend/op-plugin, under docs/zh/custom_APIs/torch_npu.
- "aclnn...": that interface's page in CANN's ops-transformer or ops-nn.
- "tiling": the checks in the operator's op_host folder there; "kernel": its op_kernel folder.
- "vllm-ascend": what that project passes to the operator on a card.
"""

from tests.emulator.operators import (  # noqa: F401
    atb,
    attention,
    cache,
    elementwise,
    exchange,
    matmul,
    prolog,
    quantising,
    rotary,
    routing,
    sparse,
)
from tests.emulator.operators.registry import run

__all__ = ["run"]
