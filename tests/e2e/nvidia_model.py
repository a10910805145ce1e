"""Lets host workers run vLLM's NVIDIA class of the sparse models, with our CUDA attention layer."""

from vllm.distributed import get_dcp_group
from vllm.v1.worker.gpu import model_runner

from hwplugin.backends.host.worker import HostWorker
from hwplugin.hardware.records import Backend
from hwplugin.patch import sparse
from hwplugin.patch.registry import apply_patches

PADDED_TO = 8


class Worker(HostWorker):
    def load_model(self, **options):
        apply_patches(sparse.PATCHES, Backend.CUDA)
        super().load_model(**options)
        # On a single rank it would gather embeddings with a Triton kernel, which host lacks.
        self.get_model().model.replicated_embed = False

    def attention_classes(self):
        layers = self.get_model().modules()
        return sorted({type(x.self_attn).__name__ for x in layers if hasattr(x, "self_attn")})

    def watch_gathers(self):
        group, shapes = get_dcp_group(), set()
        gather = group.all_gather

        def noting(tensor, dim=-1):
            if dim == 0:
                shapes.add(tuple(tensor.shape[1:]))
            return gather(tensor, dim)

        group.all_gather, self.row_shapes = noting, shapes

    def gathered_row_shapes(self):
        return sorted(self.row_shapes)


class PaddingWorker(Worker):
    """Pads each step, as a piecewise CUDA graph does. Attention still gets only the real rows."""

    def load_model(self, **options):
        super().load_model(**options)
        size_step = model_runner.dispatch_cg_and_sync_dp
        self.paddings = set()

        def padded(manager, requests, tokens, *args, **kwargs):
            self.paddings.add(-tokens % PADDED_TO)
            return size_step(manager, requests, tokens + -tokens % PADDED_TO, *args, **kwargs)

        model_runner.dispatch_cg_and_sync_dp = padded

    def paddings_seen(self):
        return sorted(self.paddings)
