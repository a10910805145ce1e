"""What a layout says against HWPLUGIN_DCP_MERGE. The planner and the engine both ask this."""

from hwplugin import envs
from hwplugin.topology.usage import Usage

PEER_MAX_RANKS = 16  # of csrc/peer_protocol.h
REMEDY = "Unset HWPLUGIN_DCP_MERGE."


def objection(usage: Usage, ranks_on_a_node: int) -> str:
    """Empty where the merge that was named, if any, can serve."""
    is_named = usage.is_mla and usage.dcp > 1 and usage.dcp_merge not in (envs.AUTO, "vllm")
    if is_named and (cause := _cause(usage, ranks_on_a_node)):
        return f"The {usage.dcp_merge} DCP merge cannot be used. {cause}"
    return ""


def _cause(usage: Usage, ranks_on_a_node: int) -> str:
    if usage.pcp > 1:
        return "It does not serve -pcp."
    if usage.dcp_merge != "peer":
        return ""
    if usage.has_micro_batches:
        return "Micro-batches would share its pools."
    if usage.dcp > PEER_MAX_RANKS:
        return f"It takes at most {PEER_MAX_RANKS} ranks, not {usage.dcp}."
    if usage.dcp > ranks_on_a_node:
        return f"A DCP group of {usage.dcp} ranks spans nodes."
    return ""
