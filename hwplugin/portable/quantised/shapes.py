"""The whole shape that each layer of a model expects of a stored matrix.

vLLM's loaders cut a matrix that is too large, and leave part of a layer unwritten for a small one.
"""

import re
from collections import Counter
from collections.abc import Iterable

from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear

from hwplugin.portable.quantised.modelslim_config import ModelSlimConfig
from hwplugin.portable.quantised.modelslim_files import Checkpoint, damaged
from hwplugin.topology.models.modelslim import Kind, layer_of

_EXPERT_OUTPUT = re.compile(r"\.(down_proj|w2)$")


def check(model: Module, config: ModelSlimConfig, checkpoint: Checkpoint) -> None:
    """Reads the files' headers alone. A layer that is stored under another name is passed over."""
    linears: dict[str, tuple[int | None, int]] = {}
    experts: dict[str, RoutedExperts] = {}
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            names = config.stored_names(layer.prefix)
            for name, rows in zip(names, _rows_of_parts(layer, len(names)), strict=True):
                linears[name] = (rows, layer.input_size)
        elif isinstance(layer, RoutedExperts):
            experts |= dict.fromkeys(config.stored_names(layer.layer_name), layer)

    counts: Counter[str] = Counter()
    for module in checkpoint.description.modules():
        if module in linears:
            _require_shape(checkpoint, module, *linears[module])
        elif (name := layer_of(module)) in experts:
            counts[name] += 1
            moe = experts[name].moe_config
            shape = (moe.intermediate_size, moe.hidden_dim)
            _require_shape(
                checkpoint, module, *shape[:: -1 if _EXPERT_OUTPUT.search(module) else 1]
            )
    for name, count in counts.items():
        moe = experts[name].moe_config
        if count != (needed := moe.num_logical_experts * (2 + moe.is_act_and_mul)):
            raise damaged(f"{name}.*.weight", f"occurs {count} times, where {needed} are needed")


def _rows_of_parts(layer: LinearBase, parts: int) -> Iterable[int | None]:
    """None where the layer does not say how it is divided."""
    if isinstance(layer, QKVParallelLinear):  # its own sizes count the copies of a key head
        keys = layer.total_num_kv_heads
        sizes = [layer.total_num_heads * layer.head_size]
        sizes += [keys * layer.head_size, keys * layer.v_head_size]
    else:
        sizes = getattr(layer, "output_sizes", [layer.output_size])
    if parts == 1:
        return [sum(sizes)]
    return sizes if len(sizes) == parts else [None] * parts


def _require_shape(checkpoint: Checkpoint, module: str, rows: int | None, columns: int) -> None:
    if checkpoint.description.kind_of(module) is Kind.FLOAT:
        return  # some models pad or reshape these as they load
    if rows and checkpoint.description.kind_of(module) is Kind.W4A8:
        rows //= 2
    found = checkpoint.shape(f"{module}.weight")
    expected = (rows or found[0], columns)
    if found != expected:
        raise damaged(f"{module}.weight", f"has the shape {found}, and its layer takes {expected}")
