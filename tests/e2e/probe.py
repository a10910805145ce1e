"""Runs inside the workers: reports what they really use, and plants faults."""

import contextlib
from unittest import mock
from urllib.parse import urlsplit

import psutil
import torch
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip

from hwplugin import envs
from hwplugin.backends.host.worker import HostWorker
from hwplugin.kernels.mla.tune_file import tuned_card
from hwplugin.patch.catalogue import WORKER_PATCHES
from tests.e2e.dcp_probe import DcpProbe
from tests.e2e.kernel_probe import KernelProbe
from tests.e2e.model_probe import ModelProbe
from tests.e2e.npu_probe import NpuProbe
from tests.e2e.npu_speed_probe import NpuSpeedProbe
from tests.e2e.quantised.probe import QuantisedProbe
from tests.e2e.transfer_probe import TransferProbe

SCALE_FAULT = 0.8
HOLES = 4096
HOLE_BYTES = 32 << 10


class Probe(
    DcpProbe, KernelProbe, ModelProbe, NpuProbe, NpuSpeedProbe, QuantisedProbe, TransferProbe
):
    def _attention_layers(self):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return [layer for layer in layers if hasattr(layer, "attn_backend")]

    def describe(self):
        storages = {
            cache.untyped_storage().data_ptr(): cache.untyped_storage().nbytes()
            for cache in self.model_runner.kv_caches
        }
        backend = getattr(type(current_platform), "hwplugin_backend", None)
        ours = {patch.target for patch in WORKER_PATCHES if backend in patch.backends}
        return {
            "worker": type(self).__name__,
            "runner": type(self.model_runner).__name__,
            "communicator": type(get_tp_group().device_communicator).__name__,
            "attention": sorted({x.attn_backend.get_name() for x in self._attention_layers()}),
            "patches_in_wrong_state": [
                patch.name
                for patch in WORKER_PATCHES
                if patch.is_applied() != (patch.target in ours)
            ],
            "cache_bytes": sum(storages.values()),
            "device_bytes": current_platform.get_device_total_memory(),
            "cache_groups": len(self.model_runner.kv_cache_config.kv_cache_groups),
            "packed_weights": sum(weight.is_mkldnn for weight in self.get_model().parameters()),
            "threads": torch.get_num_threads(),
            "address": get_ip(),
            "store_port": urlsplit(self.distributed_init_method).port,
        }

    def local_experts(self):
        """A fingerprint of each expert that this rank holds, layer by layer."""
        weights = self.get_model().named_parameters()
        return [x.flatten(1)[:, 0].tolist() for name, x in weights if name.endswith("w13_weight")]

    def settings(self):
        return {variable.name: variable.text for variable in envs.own_variables() if variable.text}

    def free_bytes(self):
        if self.device.type == "cpu":
            return psutil.virtual_memory().available
        return torch.accelerator.get_memory_info()[0]

    def fragment_heap(self):
        """Leaves 128 MiB of holes that malloc does not return by itself, and names the process."""
        self._blocks = [b"x" * HOLE_BYTES for _ in range(2 * HOLES)][::2]
        return {"pid": psutil.Process().pid}

    def _query_weights(self):
        for name, module in self.get_model().named_modules():
            if name.endswith(("self_attn.q_proj", "self_attn.q_b_proj")):
                yield module.weight.data
            elif name.endswith("self_attn.qkv_proj"):
                yield module.weight.data[: module.num_heads * module.head_size]

    @torch.inference_mode()
    def plant_attention_fault(self):
        """A softmax scale that is off by a fifth. In MLA layers it reaches decode alone.

        A graph keeps the scale that it was captured with, so an NPU runs eagerly meanwhile. On
        CUDA the queries' weights are scaled instead, which reaches prefill too.
        """
        self._fault = contextlib.ExitStack()
        if self.device.type == "npu":
            self._fault.enter_context(self.model_runner.eagerly())
        if current_platform.is_cuda():
            for weight in self._query_weights():
                self._fault.callback(weight.copy_, weight.clone())
                weight.mul_(SCALE_FAULT)
        else:
            for layer in self._attention_layers():
                self._fault.callback(setattr, layer.impl, "scale", layer.impl.scale)
                layer.impl.scale *= SCALE_FAULT

    @torch.inference_mode()
    def remove_attention_fault(self):
        self._fault.close()

    def choose_the_worst_tokens(self):
        for layer in self._attention_layers():
            if layer.indexer is not None:
                layer.indexer.wk_weights_proj.weight.data[layer.indexer.head_dim :] *= -1

    def attend_densely(self):
        """Swaps the indexer's choice for every token, as dense attention would."""
        everything = torch.arange(self.model_config.max_model_len, dtype=torch.int32)
        rows = self.scheduler_config.max_num_batched_tokens
        for layer in self._attention_layers():
            layer.impl.topk_indices_buffer = everything.repeat(rows, 1).to(self.device)


class WorkerWithFaultyKernelOnRankOne(HostWorker):
    def is_faulty(self):
        return self.rank == 1

    def spoiled(self, kernel):
        def launch(scale, **rest):
            return kernel(scale=scale * (SCALE_FAULT if self.is_faulty() else 1), **rest)

        return launch

    def load_model(self, **options):
        from hwplugin.kernels.mla import check as mla_check
        from hwplugin.kernels.sparse import triton_ops as sparse_triton

        with (
            mock.patch.object(mla_check, "mla_decode", self.spoiled(mla_check.mla_decode)),
            mock.patch.object(sparse_triton, "attend", self.spoiled(sparse_triton.attend)),
        ):
            super().load_model(**options)


class WorkerWithFaultyTilingsOnRankOne(WorkerWithFaultyKernelOnRankOne):
    def is_faulty(self):
        return super().is_faulty() and bool(tuned_card(self.device).tuned)


class WorkerWhoseTowerNeedsCuda(HostWorker):
    def load_model(self, **options):
        from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

        with mock.patch.object(MMEncoderAttention, "forward", MMEncoderAttention._forward_fa):
            super().load_model(**options)
