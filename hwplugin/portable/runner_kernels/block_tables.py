"""vLLM's block tables, reached as tensors: its kernels take tables of raw addresses."""

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.block_table import BlockTables

from hwplugin.portable.runner_kernels import shortcuts
from hwplugin.portable.runner_kernels.indexing import arange_like, locate_tokens, read_clamped

_NULL_BLOCK = 0


class PortableBlockTables(BlockTables):
    """As in vLLM, a gathered row holds stale block ids past the blocks of its request."""

    def init_block_table_layout_tensors(self) -> None:
        """Groups are walked on the host, so no address or layout goes to the device."""
        self._is_sharded = [self.cp_size > 1 and flag for flag in self.dcp_sharded.tolist()]

    def apply_staged_writes(self) -> None:
        for table in self.block_tables:
            table.apply_write()
        self.num_blocks.copy_to_uva()

    def gather_block_tables(
        self,
        idx_mapping: Tensor,
        num_reqs_padded: int,
        out: tuple[Tensor, ...] | None = None,
        out_ptrs: Tensor | None = None,
        num_computed_tokens: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        num_reqs, num_rows = len(idx_mapping), num_reqs_padded
        if out is None:
            out = tuple(self.input_block_tables)
            num_rows = max(num_rows, self._num_dirty_rows)
            self._num_dirty_rows: int = num_reqs

        for group, gathered in enumerate(out):
            width = int(self.num_blocks.np[group].max())
            blocks = self.block_tables[group].gpu[idx_mapping, :width]
            reach = self._sliding_window_reach[group]
            if reach > 0 and num_computed_tokens is not None:
                # Blocks behind the window may belong to another request by now.
                first_block = (num_computed_tokens[idx_mapping] - reach) // self.block_sizes[group]
                is_behind = arange_like(first_block, width) < first_block.unsqueeze(1)
                blocks.masked_fill_(is_behind, _NULL_BLOCK)
            gathered[:num_reqs, :width] = blocks
            gathered[num_reqs:num_rows].fill_(_NULL_BLOCK)
        return tuple(gathered[:num_reqs_padded] for gathered in out)

    def compute_slot_mappings(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        positions: Tensor,
        num_tokens_padded: int,
        out: Tensor | None = None,
    ) -> Tensor:
        slot_mappings = self.slot_mappings if out is None else out
        slot_mappings.fill_(PAD_SLOT_ID)
        if shortcuts.is_plain_decode():
            states, is_real = idx_mapping, None
        else:
            requests, _, is_scheduled = locate_tokens(
                query_start_loc[: len(idx_mapping) + 1], min(num_tokens_padded, len(positions))
            )
            states = idx_mapping[requests]
            # A negative state is a padding request, which owns no blocks.
            is_real = is_scheduled & (states >= 0)
            states = states.clamp(min=0)
        positions = positions[: len(states)]

        for group, is_enabled in enumerate(self._slot_mapping_enabled):
            if is_enabled:
                slot_mappings[group, : len(states)] = self._slots(group, states, positions, is_real)
        return slot_mappings[:, :num_tokens_padded]

    def _slots(
        self, group: int, states: Tensor, positions: Tensor, is_stored: Tensor | None
    ) -> Tensor:
        block_size = self.block_sizes[group]
        if self._is_sharded[group]:
            # Ranks take turns at runs of `cp_interleave` tokens, and each packs its own densely.
            runs = positions // self.cp_interleave
            is_own = runs % self.cp_size == self.cp_rank
            is_stored = is_own if is_stored is None else is_stored & is_own
            positions = runs // self.cp_size * self.cp_interleave + positions % self.cp_interleave
        blocks = read_clamped(self.block_tables[group].gpu, states, positions // block_size)
        slots = torch.add(positions % block_size, blocks, alpha=block_size)
        return slots if is_stored is None else torch.where(is_stored, slots, PAD_SLOT_ID)
