"""The rules by which a shard of a quantised weight must hold whole blocks or groups."""

import math
from collections.abc import Iterator

from hwplugin.topology.case import FP8_TRITON_CAPABILITY, WORKSTATION_BLACKWELL, Case, Problem
from hwplugin.topology.models import converted
from hwplugin.topology.models.model import Experts, Matrix, Split
from hwplugin.topology.models.quantisation import Format, Scheme

FINEST_GROUP = 32  # to which vLLM refines the scales of experts
W4A8_ALIGNMENT = 256
CUTLASS_NVFP4_ALIGNMENT = 64
SLOW_KERNEL = "slow_kernel"


def quantised_shards(case: Case) -> Iterator[Problem]:
    if case.converts:
        yield from _converted(case)
        return
    for kind in case.model.kinds:
        for matrix in kind.matrices:
            if matrix.scheme and matrix.scheme.group:
                yield from _linear(case, matrix, matrix.scheme)
        if (experts := kind.experts) and experts.scheme and experts.scheme.group:
            yield from _routed(case, experts, experts.scheme)


def _converted(case: Case) -> Iterator[Problem]:
    """FP8 has no blocks left. A group of int4 is made finer, as far as the operators allow."""
    for kind in case.model.kinds:
        experts = kind.experts
        scheme = case.as_held(experts.scheme) if experts else None
        if not (experts and scheme and scheme.group):
            continue
        shard = case.expert_shard(experts)
        if math.gcd(scheme.group, shard, experts.hidden) % converted.GROUP_UNIT:
            yield Problem(
                "quant_group",
                f"An expert's shard is {shard} wide, which splits {_unit(scheme, scheme.group)} "
                f"into parts that are no multiple of {converted.GROUP_UNIT}. -ep keeps experts "
                "whole.",
            )


def _linear(case: Case, matrix: Matrix, scheme: Scheme) -> Iterator[Problem]:
    shards, is_block = case.shards(matrix), scheme.format is Format.BLOCK_FP8
    if shards == 1 or (matrix.is_shared_expert and case.model.family.pads_shared_expert):
        return
    if matrix.split is Split.ROW:
        size, unit = matrix.inputs, scheme.group
    elif matrix.split is Split.COLUMN and is_block:
        size, unit = matrix.outputs, scheme.block_rows
    else:
        return
    if size // shards % unit:
        yield Problem(
            "fp8_block_linear" if is_block else "quant_group",
            f"A shard of {matrix.name} is {size} / {shards} = {size // shards} wide, which splits "
            f"{_unit(scheme, unit)}. EP does not change this layer.",
            is_certain=is_block and case.model.quantisation == "fp8",
        )


def _unit(scheme: Scheme, size: int) -> str:
    word = "block" if scheme.format is Format.BLOCK_FP8 else "group"
    return f"the {size} {word} of its {scheme.format} weights"


def _routed(case: Case, experts: Experts, scheme: Scheme) -> Iterator[Problem]:
    shard, ranks = case.expert_shard(experts), case.layout.expert_ranks
    if case.layout.ep or ranks == 1 or experts.width % ranks or scheme.format is Format.MXFP4:
        return
    if case.pads_expert_blocks:
        return
    unit = W4A8_ALIGNMENT if scheme.format is Format.W4A8 else scheme.group
    width = f"An expert's shard is {experts.width} / {ranks} = {shard} wide"
    splits, remedy = f"{width}, which splits {_unit(scheme, unit)}", "-ep keeps experts whole."
    if scheme.format is Format.NVFP4:
        is_cutlass = case.generation == WORKSTATION_BLACKWELL and experts.is_gated
        if shard % unit:
            message = f"{splits}. vLLM builds it, but its scales may not load. {remedy}"
            yield Problem("nvfp4_align", message, is_warning=True)
        elif is_cutlass and shard % CUTLASS_NVFP4_ALIGNMENT:
            message = f"{width}, and CUTLASS kernels take multiples of {CUTLASS_NVFP4_ALIGNMENT}."
            yield Problem("nvfp4_align", f"{message} {remedy}", is_warning=True)
        return
    if shard % unit == 0:
        return
    finer, is_fp8 = math.gcd(unit, shard, experts.hidden), scheme.format is Format.BLOCK_FP8
    rule = "fp8_block_moe" if is_fp8 else "quant_group"
    if not scheme.regroups or finer < FINEST_GROUP:
        yield Problem(rule, f"{splits}. {remedy}", is_certain=False)
    elif is_fp8 and (case.capability or 0) < FP8_TRITON_CAPABILITY:
        message = f"{splits}, and finer scales need sm{FP8_TRITON_CAPABILITY} or later. {remedy}"
        yield Problem(rule, message, is_certain=False)
    else:
        message = f"{splits}. vLLM refines the scales to {finer}, which only Triton's kernel takes."
        yield Problem(SLOW_KERNEL, f"{message} {remedy}", is_warning=True)
