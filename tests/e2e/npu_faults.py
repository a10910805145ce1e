"""Workers of the Ascend backend with a fault that its start-up checks must find."""

from datetime import timedelta

from hwplugin.backends.ascend import graphs
from hwplugin.backends.ascend.attn.paging import StepLengths
from hwplugin.backends.ascend.speedups import trial
from hwplugin.backends.ascend.worker import AscendWorker
from tests.e2e.npu_probe import stale_lengths


class WorkerWithStaleGraphsOnRankOne(AscendWorker):
    def compile_or_warm_up_model(self):
        if self.rank == 1:
            stale_lengths(StepLengths)
        return super().compile_or_warm_up_model()


def refuse(*arguments):
    raise RuntimeError("alloc sq cq fail")


class WorkerThatCannotCapture(AscendWorker):
    def init_device(self):
        graphs.DecodeGraph.capture_attention = refuse
        super().init_device()


class WorkerThatCannotCaptureOnRankOne(AscendWorker):
    def init_device(self):
        if self.rank == 1:
            graphs.DecodeGraph.capture_attention = refuse
            trial.PATIENCE = timedelta(seconds=5)
        super().init_device()


class WorkerThatCannotReplay(AscendWorker):
    def init_device(self):
        graphs.DecodeGraph.replay = refuse
        super().init_device()
