"""Runs inside the workers: plants the fault that hwplugin's connector is there to avoid."""

from vllm.distributed.kv_transfer import get_kv_transfer_group


class TransferProbe:
    def plant_plain_block_copy(self):
        """As vLLM copies: as though every layer kept its cache in vLLM's layout."""
        worker = get_kv_transfer_group().connector_worker
        self._sound_copy = worker.copy_blocks

        def copy(source, target, source_ids, target_ids, direction):
            for name in source:
                target[name][target_ids] = source[name][source_ids].to(target[name].device)

        worker.copy_blocks = copy

    def remove_plain_block_copy(self):
        get_kv_transfer_group().connector_worker.copy_blocks = self._sound_copy
