"""Chooses the merge of decode context parallelism, and puts it on a model's MLA layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import ParallelConfig
from vllm.logger import init_logger
from vllm.v1.attention.ops.dcp import MLADCPManager

from hwplugin import envs
from hwplugin.common.parallel.dcp_merges import MERGES, Merge
from hwplugin.common.parallel.guarded_weight import guard
from hwplugin.errors import UnsupportedError
from hwplugin.kernels.dcp.partials import Partials
from hwplugin.kernels.dcp.peer import DIM_MULTIPLE

logger = init_logger(f"vllm.{__name__}")

STOCK = "vllm"
# The weights of the query-side and value-side matmuls, in all of vLLM's MLA layers.
MATMUL_WEIGHTS = ("W_UK_T", "W_UK_T_dcp_qrep", "W_UK_T_sp", "W_UV", "W_UV_dcp")
# vLLM's figure. Below it, reading the group's W_UV costs more than the smaller exchange saves.
PROJECT_FIRST_MIN_TOKENS = 8


@dataclass(frozen=True)
class LayerMerge:
    """A merge, with the two signatures by which vLLM's layers call their manager."""

    merge: Merge
    natural_log: bool

    def combine(
        self,
        partial_output: torch.Tensor,
        partial_lse: torch.Tensor,
        seq_lens: torch.Tensor | None = None,
        query_start_loc: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self.merge(
            Partials(partial_output, partial_lse, seq_lens, query_start_loc, self.natural_log)
        )

    def v_up_proj_combine(
        self,
        cp_attn_out: torch.Tensor,
        cp_attn_lse: torch.Tensor,
        w_uv: torch.Tensor,
        out: torch.Tensor,
        seq_lens: torch.Tensor | None = None,
        query_start_loc: torch.Tensor | None = None,
    ) -> None:
        """The route around `combine`, for a layer that holds the whole group's W_UV."""
        group = self.merge.group
        out = out.unflatten(1, (-1, w_uv.shape[2]))
        if out.shape[0] < PROJECT_FIRST_MIN_TOKENS or w_uv.shape[2] % DIM_MULTIPLE:
            merged = self.combine(cp_attn_out, cp_attn_lse, seq_lens, query_start_loc)
            own = w_uv.chunk(group.world_size)[group.rank_in_group]
            torch.bmm(merged.transpose(0, 1), own, out=out.transpose(0, 1))
            return
        projected = torch.bmm(cp_attn_out.transpose(0, 1), w_uv).transpose(0, 1)
        self.merge(
            Partials(projected, cp_attn_lse, seq_lens, query_start_loc, self.natural_log), out
        )


def install_dcp_merge(
    models: Iterable[torch.nn.Module], parallel: ParallelConfig, device: torch.device
) -> None:
    """Every rank calls this once its weights are loaded, and before any graph is captured."""
    layers: list[Any] = [
        layer
        for model in models
        for layer in model.modules()
        if isinstance(getattr(layer, "dcp_manager", None), MLADCPManager)
    ]
    # A draft model may differ from its target in all three.
    merges: dict[tuple[torch.dtype, int, int], Merge | None] = {}
    for layer in layers:
        manager = layer.dcp_manager
        shape = (manager.output_dtype, manager.num_heads, manager.output_head_dim)
        if shape not in merges:
            merges[shape] = choose_merge(manager, parallel, device)
        if merge := merges[shape]:
            adapter = LayerMerge(merge, manager.is_lse_base_on_e)
            manager.combine = adapter.combine
            if manager.v_up_proj_combine is not None:
                manager.v_up_proj_combine = adapter.v_up_proj_combine
        is_at_risk = manager.group.device_communicator.matmul_reads_past_operands()
        if is_at_risk and envs.DCP_MERGE.get() != STOCK:
            guard_matmuls(layer)


def guard_matmuls(layer: torch.nn.Module) -> None:
    """Does nothing to a layer that is not MLA."""
    for name in MATMUL_WEIGHTS:
        guard(getattr(layer, name, None))


def choose_merge(manager: Any, parallel: ParallelConfig, device: torch.device) -> Merge | None:
    """The first candidate that works on all of the group's ranks. None leaves vLLM's."""
    setting = envs.DCP_MERGE.get()
    if setting != envs.AUTO:
        candidates, reason = [setting], f"HWPLUGIN_DCP_MERGE={setting}"
    elif parallel.prefill_context_parallel_size > 1:
        candidates, reason = [STOCK], "prefill context parallelism keeps every head on every rank"
    else:
        candidates = list(manager.group.device_communicator.automatic_dcp_merges(manager))
        reason = "it is this backend's first choice for these devices"

    for name in candidates:
        try:
            merge = None if name == STOCK else _start(name, manager, parallel, device)
            break
        except UnsupportedError as error:
            if name == candidates[-1]:
                raise UnsupportedError(
                    f"The {name} DCP merge cannot be used. {error.cause}", error.remedy
                ) from None
            logger.warning("hwplugin cannot use the %s DCP merge. %s", name, error)
            reason = f"{name} cannot be used"
    logger.info("hwplugin uses the %s DCP merge: %s.", name, reason)
    return merge


def _start(name: str, manager: Any, parallel: ParallelConfig, device: torch.device) -> Merge:
    if parallel.prefill_context_parallel_size > 1:
        raise UnsupportedError("It does not serve -pcp.", "Unset HWPLUGIN_DCP_MERGE.")
    if name == "peer" and manager.num_ubatches > 1:
        raise UnsupportedError(
            "Micro-batches would share its pools.", "Remove --enable-dbo, or use a2a."
        )
    merge = MERGES[name](manager.group, manager.output_dtype, device)
    merge.check(manager.num_heads * manager.group.world_size, manager.output_head_dim)
    return merge
