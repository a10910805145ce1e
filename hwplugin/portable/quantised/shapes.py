"""The whole shape that each layer of a model expects of a stored matrix.

vLLM's loaders cut a matrix that is too large, and leave part of a layer unwritten for a small one.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear

from hwplugin.portable.quantised.config import IntegerConfig
from hwplugin.portable.quantised.files import Files
from hwplugin.topology.models.modelslim import layer_of

_EXPERT_OUTPUT = re.compile(r"\.(down_proj|w2)$")
# The outputs and inputs that each module's tensors stand for. None for floats, which some models
# pad or reshape as they load.
Shapes = Mapping[str, tuple[int, ...] | None]


def check(model: Module, config: IntegerConfig, files: Files, shapes: Shapes) -> None:
    """A layer that is stored under another name is passed over."""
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
    for module, found in shapes.items():
        if module in linears:
            rows, columns = linears[module]
        elif (name := layer_of(module)) in experts:
            counts[name] += 1
            moe = experts[name].moe_config
            rows, columns = moe.intermediate_size, moe.hidden_dim
            if _EXPERT_OUTPUT.search(module):
                rows, columns = columns, rows
        else:
            continue
        if found is not None and found != (expected := (rows or found[0], columns)):
            fault = f"has the shape {found}, and its layer takes {expected}"
            raise files.damaged(f"{module}.weight", fault)
    for name, count in counts.items():
        moe = experts[name].moe_config
        if count != (needed := moe.num_logical_experts * (2 + moe.is_act_and_mul)):
            fault = f"occurs {count} times, where {needed} are needed"
            raise files.damaged(f"{name}.*.weight", fault)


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
