"""Lets host workers run vLLM's NVIDIA class of the sparse models, with our CUDA attention layer."""

from hwplugin.backends.host.worker import HostWorker
from hwplugin.hardware.records import Backend
from hwplugin.patch import sparse
from hwplugin.patch.registry import apply_patches


class Worker(HostWorker):
    def load_model(self, **options):
        apply_patches(sparse.PATCHES, Backend.CUDA)
        super().load_model(**options)
        # On a single rank it would gather embeddings with a Triton kernel, which host lacks.
        self.get_model().model.replicated_embed = False

    def attention_classes(self):
        layers = self.get_model().modules()
        return sorted({type(x.self_attn).__name__ for x in layers if hasattr(x, "self_attn")})
