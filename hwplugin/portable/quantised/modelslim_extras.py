"""What a ModelSlim checkpoint may add to a model: biases, and a matrix before its MTP layer."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase
from vllm.model_executor.utils import set_weight_attrs

from hwplugin.portable.quantised.modelslim_config import ModelSlimConfig
from hwplugin.portable.quantised.modelslim_files import Checkpoint, damaged

# QuaRot moves the last norm's weight into the output head. This gives it back to GLM-5's draft.
DRAFT_ROTATION = "rot.weight"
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
    return taken


def _shift_output(norm: RMSNorm | GemmaRMSNorm, name: str, bias: Tensor) -> None:
    if bias.shape != norm.weight.shape:
        raise damaged(name, f"has the shape {tuple(bias.shape)}, unlike its norm's weight")
    if bias.any():  # most recipes save zeros, which are not worth an operator in each step
        norm.register_forward_hook(partial(_add, _beside(norm.weight, bias)))


def _add(bias: Tensor, norm: Module, inputs: object, output: _NormOutput) -> _NormOutput:
    if isinstance(output, Tensor):
        return output + bias
    normed, residual = output
    return normed + bias, residual


def _rotate_input(norm: RMSNorm | GemmaRMSNorm, matrix: Tensor) -> None:
    if matrix.shape != 2 * tuple(norm.weight.shape):
        raise damaged(DRAFT_ROTATION, f"has the shape {tuple(matrix.shape)}, unlike the model")
    norm.register_forward_pre_hook(partial(_multiply, _beside(norm.weight, matrix)))


def _multiply(matrix: Tensor, norm: Module, inputs: tuple[Tensor]) -> Tensor:
    return functional.linear(*inputs, matrix)


def _beside(weight: Tensor, tensor: Tensor) -> Tensor:
    """A copy, since the tensor itself maps a file."""
    return tensor.to(weight.dtype, copy=True).to(weight.device)


def _make_room_for_a_bias(layer: LinearBase) -> None:
    """vLLM's models skip a bias that their layer lacks, without a word."""
    is_split = isinstance(layer, ColumnParallelLinear)
    size = layer.output_size_per_partition if is_split else layer.output_size
    zeros = torch.zeros(size, dtype=layer.params_dtype, device=layer.weight.device)
    layer.bias = Parameter(zeros, requires_grad=False)
    set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})
