"""Runs inside emulated NPU workers: counts the CPU's calls, and measures scratch memory."""

import contextlib
import sys
from collections import Counter

import torch

from tests.e2e.npu_probe import OUTPUT_WAIT


def _counters():
    return sys.modules["tests.emulator.counters"]


def _totals():
    snapshot = _counters().snapshot()
    return {
        "operators": Counter(snapshot["operators"]),
        "ai_cpu": Counter(snapshot["ai_cpu"]),
        "replayed": Counter(snapshot["replayed"]),
        "updates": snapshot["updates"],
        "replays": snapshot["replays"],
    }


def _since(earlier, later):
    return {name: later[name] - earlier[name] for name in later}


@contextlib.contextmanager
def _peak_bytes():
    """Yields a list that gains the most that was allocated, beyond what already was."""
    torch.npu.reset_peak_memory_stats()
    before, peak = torch.npu.memory_allocated(), []
    yield peak
    peak.append(torch.npu.max_memory_allocated() - before)


class NpuSpeedProbe:
    def watch_calls(self, mode):
        """Notes each step, from one `execute_model` to the next, and the end of each layer."""
        runner = self.model_runner
        self._watch = contextlib.ExitStack()
        self._marks, self._layer_ends = [], []
        syncs = self._watch.enter_context(_counters().sync_stacks(depth=2))
        if mode == "eager":
            self._watch.enter_context(runner.eagerly())
        execute = runner.execute_model

        def execute_model(scheduled, *args, **kwargs):
            other_syncs = sum(OUTPUT_WAIT not in stack for stack in list(syncs))
            totals = _totals() | {"other syncs": other_syncs}
            self._marks.append((scheduled.num_scheduled_tokens, totals))
            self._layer_ends.append([])
            return execute(scheduled, *args, **kwargs)

        runner.execute_model = execute_model
        self._watch.callback(delattr, runner, "execute_model")
        for layer in self.get_model().model.layers:
            hook = layer.register_forward_hook(lambda *_: self._layer_ends[-1].append(_totals()))
            self._watch.callback(hook.remove)

    def steady_calls(self, requests):
        """The counts of each step whose neighbours decode the very same requests, this many."""
        self._watch.close()
        marks, steps = self._marks, []
        for index in range(1, len(marks) - 1):
            (before, _), (now, start), (after, end) = marks[index - 1 : index + 2]
            is_decode = set(now.values()) == {self.model_runner.decode_query_len}
            if before == now == after and is_decode and len(now) == int(requests):
                ends = self._layer_ends[index]
                last_layer = _since(*ends[-2:])["operators"] if ends else None
                steps.append(_since(start, end) | {"last layer": last_layer})
        return {"steps": steps}

    def operator_totals(self):
        totals = _totals()
        return dict(totals["operators"] + totals["replayed"])

    def gather_tokens_instead(self):
        for module in self.get_model().modules():
            if getattr(getattr(module, "quant_method", None), "dispatcher", None):
                module.quant_method.dispatcher = None
        self.model_runner.drop_graphs()

    def watch_routes(self):
        """Notes how the tokens of each eager step are dispatched."""
        from hwplugin.backends.ascend.fused.dispatcher import Dispatcher

        self._routes, choose = Counter(), Dispatcher._route

        def route(dispatcher, sharers):
            chosen = choose(dispatcher, sharers)
            if chosen is None:
                self._routes["gathered"] += 1
            elif chosen.most_tokens:
                self._routes["unequal"] += 1
            else:
                self._routes["equal" if chosen.is_real.any() else "idle"] += 1
            return chosen

        Dispatcher._route = route

    def routes(self):
        return dict(self._routes)

    def hccl_groups(self):
        from vllm.distributed import get_tp_group

        tensor_parallel = f"group_name_{get_tp_group().device_group.group_name}"
        groups = sys.modules["tests.emulator.hccl"].communicators()
        described = [[x.group == tensor_parallel, x.buffer_mb, x.expansion_mode] for x in groups]
        return {"groups": described}

    def segments(self):
        return {"expandable": [x["is_expandable"] for x in torch.npu.memory_snapshot()]}

    def shorten_decode_calls(self, keys):
        """Stands for contexts beyond the operator's limit, which a CPU would take hours to fill."""
        from hwplugin.backends.ascend.operators import contracts

        contracts.MAX_DECODE_KEYS = int(keys)

    @torch.inference_mode()
    def expert_scratch(self, tokens, experts):
        """The peak of one layer on gathered tokens, as if its experts were a few of these."""
        from vllm.forward_context import set_forward_context
        from vllm.model_executor.layers.fused_moe import RoutedExperts

        layer = next(x for x in self.get_model().modules() if isinstance(x, RoutedExperts))
        tokens, choices = int(tokens), layer.moe_config.experts_per_token
        layer.global_num_experts = int(experts)
        x = torch.ones(tokens, layer.moe_config.hidden_dim, dtype=self.model_config.dtype).npu()
        chosen = torch.arange(tokens * choices).view(tokens, choices) % int(experts)
        inputs = (x, torch.ones(tokens, choices).npu(), chosen.int().npu())
        with set_forward_context(None, self.vllm_config), _peak_bytes() as peak:
            sums = layer.forward_modular(*inputs)
        return {"peak": peak[0] - sums.nbytes}

    @torch.inference_mode()
    def prompt_scratch(self, tokens, context):
        """The peaks of vLLM's profile, and of a prompt's chunk after this much context."""
        runner = self.model_runner
        with _peak_bytes() as profiled:
            runner._dummy_run(int(tokens), skip_attn=True, is_profile=True)
        with _peak_bytes() as used:
            runner._dummy_run(int(tokens), context_len=int(context))
        return {"profiled": profiled[0], "used": used[0]}
