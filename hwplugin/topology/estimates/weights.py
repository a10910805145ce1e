"""The bytes of weights that one device holds."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from hwplugin.topology.case import Case, round_up
from hwplugin.topology.models import modelslim
from hwplugin.topology.models.model import Experts, Layer, Split, Stage
from hwplugin.topology.models.quantisation import OUTPUT_HEAD, Scheme, ceil_div


@dataclass(frozen=True)
class LayerWeights:
    """One device's part of a layer."""

    dense_bytes: int  # what every token passes through
    dense_parameters: int
    expert_bytes: int  # of all its routed experts
    expert_parameters: int  # of one
    copied_bytes: int = 0  # of matrices that are also kept in another order
    by_scheme: tuple[tuple[Scheme | None, int], ...] = ()  # the dense parameters, as they are held

    @property
    def bytes(self) -> int:
        return self.dense_bytes + self.expert_bytes + self.copied_bytes


def layer_weights(case: Case, layer: Layer) -> LayerWeights:
    size = copies = 0
    parameters: Counter[Scheme | None] = Counter()
    for matrix in layer.matrices:
        shards, outputs, inputs = case.shards(matrix), matrix.outputs, matrix.inputs
        if matrix.split is Split.ROW:
            inputs = ceil_div(inputs, shards)
        else:
            outputs = ceil_div(outputs, shards)
        held = case.as_held(matrix.scheme, matrix.name)
        size += _bytes(case, held, outputs, inputs)
        parameters[held] += outputs * inputs
        if matrix.name.endswith("kv_b_proj") and case.may_use_prolog:
            copies += _bytes(case, None, outputs, inputs)
    experts = _experts(case, layer.experts)
    return LayerWeights(size, parameters.total(), *experts, copies, tuple(parameters.items()))


def _bytes(case: Case, scheme: Scheme | None, outputs: int, inputs: int) -> int:
    if scheme:
        return scheme.size(outputs, inputs)
    return outputs * inputs * case.dtype_bytes


def _experts(case: Case, experts: Experts | None) -> tuple[int, int]:
    if not experts:
        return 0, 0
    sizes = (case.expert_shard(experts), experts.hidden)
    width, hidden = map(round_up, sizes, case.expert_alignment(experts))
    projections, scheme = 1 + experts.is_gated, case.as_held(experts.scheme)
    if scheme and scheme.regroups and scheme.group:
        scheme = replace(scheme, group=math.gcd(scheme.group, width, hidden))
    one = _bytes(case, scheme, projections * width, hidden) + _bytes(case, scheme, hidden, width)
    return one * case.local_experts(experts), (projections + 1) * width * hidden


def head_bytes(case: Case) -> int:
    model = case.model
    scheme = case.as_held(model.head_scheme, OUTPUT_HEAD)
    return _bytes(case, scheme, case.padded_vocab // case.layout.tp, model.hidden)


def stage_bytes(case: Case, stage: Stage, layers: list[LayerWeights]) -> int:
    """`layers` has an entry for each of the model's kinds."""
    model, options = case.model, case.options
    size = sum(layers[kind].bytes * count for kind, count in stage.layers)
    has_embeddings = stage.is_first or model.family.embeds_on_every_stage
    if has_embeddings or (stage.is_last and options.has_drafts):
        size += _bytes(case, None, case.padded_vocab // case.layout.tp, model.embedding_width)
    if stage.is_last and not (model.ties_embeddings and has_embeddings):
        size += head_bytes(case)
    if stage.is_last and options.has_drafts and model.quantisation == modelslim.METHOD:
        size += head_bytes(case)  # under QuaRot, the draft cannot share the model's
    if model.tower and stage.is_first and case.loads_tower:
        shards = case.layout.tp if case.splits_tower else 1
        size += model.tower.parameters * case.dtype_bytes // shards
    return size
