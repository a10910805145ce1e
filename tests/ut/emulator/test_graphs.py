"""Capture, task updates and replay."""

import pytest
import torch

from tests.ut.emulator import calls
from tests.ut.emulator.calls import V1, V2


class CapturedAttention:
    def __init__(self, name):
        self.operator = getattr(torch.ops.npu, name)
        self.rename = calls.as_v2 if name == V2 else dict
        self.arguments = calls.on_device(calls.gqa(queries=(1, 1)))
        query = self.arguments["query"]
        self.outputs = torch.empty_like(query), query.new_empty(1, dtype=torch.float32)
        measure = getattr(torch.ops.npu, f"_{name}_get_max_workspace")
        self.workspace = measure(**self.rename(self.arguments))
        self.graph, self.event = torch.npu.NPUGraph(), torch.npu.ExternalEvent()
        self.side = torch.npu.Stream()
        with torch.npu.graph(self.graph):
            stream = torch.npu.current_stream()
            self.event.wait(stream)
            self.event.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            self.issue([1, 1])
            self.handle = torch.npu.graph_task_group_end(stream)
            self.doubled = self.outputs[0] * 2

    def with_lengths(self, lengths):
        return self.rename(self.arguments | {"actual_seq_lengths_kv": lengths})

    def issue(self, lengths):
        arguments = self.with_lengths(lengths)
        self.operator.out(**arguments, workspace=self.workspace, out=list(self.outputs))

    def update(self, issue):
        with torch.npu.stream(self.side):
            torch.npu.graph_task_update_begin(self.side, self.handle)
            issue()
            torch.npu.graph_task_update_end(self.side)

    def replay_gives(self, lengths):
        self.event.record(self.side)
        self.graph.replay()
        return torch.equal(self.doubled, self.operator(**self.with_lengths(lengths))[0] * 2)


def test_capture_runs_nothing_and_replay_reads_the_same_addresses():
    from tests.emulator import counters

    x, total = torch.ones(2, 4, device="npu"), torch.zeros(2, 2, device="npu")
    factor, pinned = torch.tensor(2.0), torch.zeros(2, 2, pin_memory=True)
    pool, graphs = torch.npu.graph_pool_handle(), []
    for _ in range(2):
        graphs.append(torch.npu.NPUGraph())
        with torch.inference_mode(), torch.npu.graph(graphs[-1], pool=pool):
            y = torch.ops.npu.npu_swiglu(x * factor)
            total.add_(y).add_(pinned.to("npu", non_blocking=True))
    assert not total.any()
    assert y.isnan().all()
    x.fill_(10), factor.fill_(0), pinned.fill_(1)
    for graph in graphs:
        graph.replay()
    assert total.tolist() == [[802, 802]] * 2
    assert counters.snapshot()["replays"] == 2
    assert counters.snapshot()["replayed"]["npu.npu_swiglu"] == 2


def test_a_host_sync_during_capture_is_an_error():
    x = torch.ones(2, device="npu")
    for sync in (x[0].item, x.cpu, x.nonzero, lambda: torch.tensor([1], device="npu")):
        graph = torch.npu.graph(torch.npu.NPUGraph())
        # The code is CANN's for a stream that is being captured.
        with pytest.raises(RuntimeError, match="107027"), graph:
            sync()


@pytest.mark.parametrize("name", [V1, V2])
def test_lengths_are_stale_until_they_are_updated(name):
    captured = CapturedAttention(name)
    assert not captured.replay_gives([130, 7])
    assert captured.replay_gives([1, 1])
    before = captured.outputs[0].clone()
    captured.update(lambda: captured.issue([130, 7]))
    assert torch.equal(captured.outputs[0], before)
    assert captured.replay_gives([130, 7])


def test_each_replay_needs_its_event_recorded():
    captured = CapturedAttention(V1)
    assert captured.replay_gives([1, 1])
    with pytest.raises(RuntimeError, match="would wait for ever"):
        captured.graph.replay()


def test_an_update_must_repeat_the_tasks_of_its_group():
    captured = CapturedAttention(V1)
    with pytest.raises(RuntimeError, match="must repeat"):
        captured.update(captured.doubled.zero_)


def test_the_out_form_checks_its_output_and_workspace():
    captured = CapturedAttention(V1)
    captured.workspace = captured.workspace[:16]
    with pytest.raises(RuntimeError, match="workspace"):
        captured.issue([1, 1])
    captured.outputs = captured.outputs[0].flatten(1), captured.outputs[1]
    with pytest.raises(RuntimeError, match="attention_out must have shape"):
        captured.issue([1, 1])


def test_updates_are_counted():
    from tests.emulator import counters

    captured = CapturedAttention(V1)
    captured.update(lambda: captured.issue([2, 2]))
    assert counters.snapshot()["updates"] == 1


@pytest.mark.parametrize("rejoins", ["after its work", "before its work", "never"])
def test_a_stream_that_joins_a_capture_must_rejoin(rejoins):
    x, side, graph = torch.ones(2, device="npu"), torch.npu.Stream(), torch.npu.NPUGraph()

    def capture():
        with torch.npu.graph(graph):
            main = torch.npu.current_stream()
            side.wait_stream(main)
            if rejoins == "before its work":
                main.wait_stream(side)
            with torch.npu.stream(side):
                x.add_(1)
            if rejoins == "after its work":
                main.wait_stream(side)

    if rejoins == "after its work":
        capture()
        graph.replay()
        assert x.tolist() == [2, 2]
    else:
        with pytest.raises(RuntimeError, match="never rejoined"):
            capture()
