"""Runs inside NPU workers: counts operators, replays and, on the emulator, host syncs."""

import contextlib
import sys
from collections import Counter

from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode

OUTPUT_WAIT = "gpu/async_utils.py"
ON_THE_DEVICE = DispatchKeySet(DispatchKey.PrivateUse1)


class OperatorCount(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += operator.namespace in ("npu", "atb")
        if operator.namespace.startswith("vllm"):  # written in Python, with operators inside
            with self:
                return operator.redispatch(ON_THE_DEVICE, *args, **(kwargs or {}))
        return operator(*args, **(kwargs or {}))


def stale_lengths(step_lengths):
    from hwplugin.backends.ascend.operators.ops import Lengths

    def for_decode(self, rows, queries=1):
        return Lengths(range(queries, rows + 1, queries), [queries] * (rows // queries))

    step_lengths.for_decode = for_decode


class NpuProbe:
    def watch_operators(self):
        """Steps run eagerly meanwhile, since a replay shows no operator."""
        self._counting = contextlib.ExitStack()
        self._counting.enter_context(self.model_runner.eagerly())
        self._operator_count = self._counting.enter_context(OperatorCount())

    def fused_operators(self):
        self._counting.close()
        return sorted(+self._operator_count.counts)

    def watch_steps(self):
        """On the emulator. A step is all from one call of `execute_model` to the next."""
        counters = sys.modules["tests.emulator.counters"]
        self._steps, execute = [], self.model_runner.execute_model
        self._watching = contextlib.ExitStack()
        self._syncs = self._watching.enter_context(counters.sync_stacks(depth=2))

        def execute_model(scheduled, *args, **kwargs):
            operators = sum(counters.snapshot()["operators"].values())
            self._steps.append((scheduled.num_scheduled_tokens, self._other_syncs(), operators))
            return execute(scheduled, *args, **kwargs)

        self.model_runner.execute_model = execute_model

    def _other_syncs(self):
        return sum(OUTPUT_WAIT not in stack for stack in list(self._syncs))

    def watched_steps(self):
        """Another thread may wait for the outputs, so those waits are counted over all steps."""
        del self.model_runner.execute_model
        self._watching.close()
        steps, decoded = self._steps, {1 + self.model_runner.num_speculative_steps}
        return {
            "waits per step": (len(self._syncs) - self._other_syncs())
            / sum(bool(x[0]) for x in steps),
            # Those whose neighbours decode the very same requests.
            "steady": [
                [len(now[0]), later[1] - now[1], later[2] - now[2]]
                for earlier, now, later in zip(steps, steps[1:], steps[2:], strict=False)
                if earlier[0] == now[0] == later[0] and set(now[0].values()) == decoded
            ],
        }

    def count_replays(self):
        self._replays = Counter()
        for size, graph in self.model_runner.cudagraph_manager.graphs.items():

            def replay(real=graph.replay, tokens=size.num_tokens):
                self._replays[tokens] += 1
                real()

            graph.replay = replay

    def replays(self):
        return dict(self._replays)

    def freeze_graph_lengths(self):
        """As if a graph's attention kept the lengths that it was captured with."""
        from hwplugin.backends.ascend.attn.paging import StepLengths
        from hwplugin.backends.ascend.attn.sparse_mla import AscendSparseMetadataBuilder

        stale_lengths(StepLengths)
        build = AscendSparseMetadataBuilder.build

        def stale_build(builder, common_prefix_len, common_attn_metadata, **options):
            metadata = build(builder, common_prefix_len, common_attn_metadata, **options)
            if common_attn_metadata.max_query_len == self.model_runner.decode_query_len:
                metadata.seq_lens.clamp_(max=common_attn_metadata.max_query_len)
            return metadata

        AscendSparseMetadataBuilder.build = stale_build

    def hash_on_the_cpu(self):
        """As after a failed start-up check."""
        self.model_runner.sampler._hash_device = "cpu"

    def bytes_that_graph_tasks_own(self):
        """What the graphs' attention tasks keep from the pool. The graphs are then unusable."""
        import torch

        graphs = self.model_runner.cudagraph_manager.graphs.values()
        before = torch.npu.memory_allocated()
        assert sum(len(graph._tasks) for graph in graphs)
        for graph in graphs:
            graph._tasks.clear()
        return before - torch.npu.memory_allocated()
