"""The working memory of a backend that bounds it itself, and the buffer for dispatching tokens."""

from hwplugin import envs
from hwplugin.hardware.dispatch import Buffer, Traffic
from hwplugin.topology.case import BYTE_BITS, Case
from hwplugin.topology.models.quantisation import ceil_div

# vLLM's bounds on a chunk of earlier context.
MOST_CHUNK_TOKENS = 65_536
CONTEXTS_IN_A_CHUNK = 8
# The expansion of two chunks, and the keys of the earlier one.
PEAK_OVER_ONE_EXPANSION = 11 / 4
SUM_BYTES = 4


def of_experts(case: Case, tokens: int) -> int:
    """Every choice of every gathered token gets a row, also where its expert is elsewhere."""
    experts, most = case.model.experts, case.hardware.memory.expert_slice_tokens
    if experts is None or most is None:
        return 0
    hidden, width = experts.hidden, case.expert_shard(experts)
    floats = case.dtype_bytes
    scheme = case.as_held(experts.scheme)
    if scheme is None or scheme.bits != BYTE_BITS:
        row = floats * (hidden + 3 * width)  # the input, the first product and its activation
    elif envs.ASCEND_FUSED_INT8.under(case.options.environment).get() and not case.layout.eplb:
        # The fused first product keeps its sums in a workspace.
        row = width + max(hidden + 2 * width * SUM_BYTES, floats * hidden)
    else:
        row = hidden + floats * (hidden + 2 * width)
    return min(tokens, most) * experts.active * row


def of_prompts(case: Case) -> int:
    """An MLA prompt expands its earlier context to keys and values, a chunk at a time."""
    model, rows = case.model, case.hardware.memory.context_chunk_rows
    matrices = (matrix for kind in model.kinds for matrix in kind.matrices)
    expansion = next((x for x in matrices if x.name.endswith("kv_b_proj")), None)
    if rows is None or expansion is None or model.is_sparse:
        return 0
    heads = ceil_div(model.heads, case.layout.tp)
    asked = case.options.max_model_len or 0
    context = asked if asked > 0 else model.context
    tokens = min(rows // heads, MOST_CHUNK_TOKENS, CONTEXTS_IN_A_CHUNK * context)
    values = tokens * heads * expansion.outputs // model.heads
    return int(values * case.dtype_bytes * PEAK_OVER_ONE_EXPANSION)


def dispatch_buffer(case: Case, requests: int) -> Buffer | None:
    """`requests` is the most in one engine's step."""
    layout, experts, rules = case.layout, case.model.experts, case.chip.dispatch
    if rules is None or experts is None or not layout.ep or layout.dp == 1:
        return None
    traffic = Traffic(
        ranks=layout.expert_ranks,
        experts=experts.count + layout.redundant_experts,
        choices=experts.active,
        hidden=experts.hidden,
    )
    tokens = requests * (1 + case.options.draft_tokens)
    return rules.buffer_for(traffic, ceil_div(tokens, layout.tp), case.options.environment)
