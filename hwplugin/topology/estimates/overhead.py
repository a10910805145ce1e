"""What a worker needs beside its weights and its cache. See docs/planner.md for the evidence."""

from hwplugin.topology.case import Case
from hwplugin.topology.estimates import scratch
from hwplugin.topology.machines.devices import GIB, Device

# Rounded from published start-up logs, as are the figures in each backend's record.
ACTIVATIONS_GIB, ACTIVATIONS_AT_LOGITS = 1.6, 1024 * 128_256  # requests times vocabulary
EXPERT_WORKSPACE_GIB = 3.4
ACTIVATIONS_AT_TOKENS = 8192
ROUTED_VALUES_AT_MOST = 32_768  # a token's choices times its width. Logs show no growth past it
GRAPHS_GIB = 0.3  # assumed, where graphs are ours. The figures above hold those of vLLM.

GATHERED_COPIES = 4  # of the other engines' tokens, in an expert layer under DP
HIDDEN_COPIES = 4  # a layer's input, its residual, its norm and its output
MLP_COPIES = 3  # the gate, the other half and their product
PROFILED_PATCHES = 65_536  # of the largest image that Qwen's towers take; assumed for others


def overhead_bytes(case: Case, device: Device, tokens: int, requests: int) -> int:
    """`tokens` and `requests` are the most in one engine's step."""
    use = case.hardware.memory
    if use.fixed_overhead_gib:
        return int(use.fixed_overhead_gib * GIB)
    size_gib = use.runtime_gib + _collectives_gib(case, device) + _workspace_gib(case, tokens)
    size_gib += GRAPHS_GIB * case.wants_graphs
    # The tower, the layers and the sampler run in turn, as do attention and the experts.
    activations = max(_of_tower(case), _of_layers(case, tokens), _of_sampler(case, requests))
    own_scratch = max(scratch.of_experts(case, tokens * case.layout.dp), scratch.of_prompts(case))
    return int(size_gib * GIB) + activations + own_scratch + _gathered(case, tokens)


def _collectives_gib(case: Case, device: Device) -> float:
    use, layout = case.hardware.memory, case.layout
    has_expert_group = bool(case.model.experts) and layout.expert_ranks > 1
    if layout.tp == 1 and not has_expert_group:
        return 0
    if device.island_size == 1:
        return use.pcie_collectives_gib
    return use.island_collectives_gib + use.expert_collectives_gib * has_expert_group


def _workspace_gib(case: Case, tokens: int) -> float:
    """Of vLLM's expert kernels."""
    experts = case.model.experts
    if experts is None or case.hardware.memory.expert_slice_tokens is not None:
        return 0
    share = min(1, experts.active * experts.hidden / ROUTED_VALUES_AT_MOST)
    return EXPERT_WORKSPACE_GIB * share * tokens / ACTIVATIONS_AT_TOKENS


def _gathered(case: Case, tokens: int) -> int:
    others = (case.layout.dp - 1) * bool(case.model.experts)
    return GATHERED_COPIES * others * tokens * case.model.hidden * case.dtype_bytes


def _of_layers(case: Case, tokens: int) -> int:
    width = case.model.widest_row // case.layout.tp
    return tokens * (HIDDEN_COPIES * case.model.hidden + MLP_COPIES * width) * case.dtype_bytes


def _of_tower(case: Case) -> int:
    tower = case.model.tower
    if tower is None or not case.loads_tower:
        return 0
    width = tower.width // (case.layout.tp if case.splits_tower else 1)
    # Most towers have no gate, and one copy of the MLP's width then serves.
    return PROFILED_PATCHES * (HIDDEN_COPIES * tower.hidden + width) * case.dtype_bytes


def _of_sampler(case: Case, requests: int) -> int:
    return int(ACTIVATIONS_GIB * GIB * requests * case.model.vocab / ACTIVATIONS_AT_LOGITS)
