"""What a ModelSlim checkpoint may add to a model: biases, and what QuaRot needs in a draft."""

from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional
from torch.utils.hooks import RemovableHandle
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase
from vllm.model_executor.utils import set_weight_attrs

from hwplugin.portable.quantised.modelslim_config import ModelSlimConfig
from hwplugin.portable.quantised.modelslim_files import DRAFT_ROTATION, Checkpoint, damaged
from hwplugin.topology.models.quantisation import OUTPUT_HEAD

_Norm: TypeAlias = RMSNorm | GemmaRMSNorm
_NormOutput = Tensor | tuple[Tensor, Tensor]


def install(model: Module, config: ModelSlimConfig, checkpoint: Checkpoint) -> set[str]:
    """Returns the tensors that it has dealt with, and that the model must not be given."""
    taken = {DRAFT_ROTATION}
    for name, layer in model.named_modules():
        if isinstance(layer, RMSNorm | GemmaRMSNorm):
            [stored] = config.stored_names(name.replace(".mtp_block", ""))
            if (bias := f"{stored}.bias") in checkpoint:
                _shift_output(layer, bias, checkpoint.tensor(bias))
                taken.add(bias)
            if name.endswith(".hnorm") and DRAFT_ROTATION in checkpoint:
                _rotate_input(layer, checkpoint.tensor(DRAFT_ROTATION))
        elif isinstance(layer, LinearBase) and layer.bias is None:
            biases = (f"{stored}.bias" for stored in config.stored_names(layer.prefix))
            if any(bias in checkpoint for bias in biases):
                _make_room_for_a_bias(layer)
        elif name.endswith(".shared_head.head") and _is_unlike_the_models_head(checkpoint, name):
            vars(model)["has_own_lm_head"] = True  # or else vLLM swaps the model's in
    return taken


def _is_unlike_the_models_head(checkpoint: Checkpoint, module: str) -> bool:
    """QuaRot folds each head's own norm into it."""
    own, models = f"{module}.weight", f"{OUTPUT_HEAD}.weight"
    if own not in checkpoint or models not in checkpoint:
        return False
    return not torch.equal(checkpoint.first_rows(own), checkpoint.first_rows(models))


def _shift_output(norm: _Norm, name: str, bias: Tensor) -> None:
    if bias.shape != norm.weight.shape:
        raise damaged(name, f"has the shape {tuple(bias.shape)}, unlike its norm's weight")
    if bias.any():  # most recipes save zeros, which are not worth an operator in each step
        _set_hook(norm, "shift", norm.register_forward_hook(partial(_add, _beside(norm, bias))))


def _add(bias: Tensor, norm: Module, inputs: object, output: _NormOutput) -> _NormOutput:
    if isinstance(output, Tensor):
        return output + bias
    normed, residual = output
    return normed + bias, residual


def _rotate_input(norm: _Norm, matrix: Tensor) -> None:
    if matrix.shape != 2 * tuple(norm.weight.shape):
        raise damaged(DRAFT_ROTATION, f"has the shape {tuple(matrix.shape)}, unlike the model")
    hook = norm.register_forward_pre_hook(partial(_multiply, _beside(norm, matrix)))
    _set_hook(norm, "rotation", hook)


def _multiply(matrix: Tensor, norm: Module, inputs: tuple[Tensor]) -> Tensor:
    return functional.linear(*inputs, matrix)


def _set_hook(norm: _Norm, purpose: str, hook: RemovableHandle) -> None:
    """Weights may be loaded into a model again."""
    attribute = f"modelslim_{purpose}"
    if earlier := getattr(norm, attribute, None):
        earlier.remove()
    setattr(norm, attribute, hook)


def _beside(norm: _Norm, tensor: Tensor) -> Tensor:
    """A copy, since the tensor itself maps a file."""
    return tensor.to(norm.weight.dtype, copy=True).to(norm.weight.device)


def _make_room_for_a_bias(layer: LinearBase) -> None:
    """vLLM's models skip a bias that their layer lacks, without a word."""
    is_split = isinstance(layer, ColumnParallelLinear)
    size = layer.output_size_per_partition if is_split else layer.output_size
    zeros = torch.zeros(size, dtype=layer.params_dtype, device=layer.weight.device)
    layer.bias = Parameter(zeros, requires_grad=False)
    set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})
