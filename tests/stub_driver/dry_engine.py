"""vLLM's engine core over our CUDA worker, for `dry_run`."""

import contextlib
import traceback
from collections import defaultdict
from unittest import mock

from vllm.config import set_current_vllm_config
from vllm.distributed import set_custom_all_reduce
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import MLAAttention
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request

from hwplugin.backends.cuda.worker import CudaWorker
from hwplugin.bench.kernel.offline import compile_launches
from hwplugin.common.attn.sparse_mla import SparseMLAImpl
from hwplugin.common.parallel.dcp_merges import Merge
from hwplugin.diagnostics.meta_device.stand_ins import as_rank
from hwplugin.patch import sparse
from hwplugin.topology.serving.layout import MAX_DEVICES
from tests.stub_driver.meta_card import CUDA

NEW_TOKENS = 3


class Worker(CudaWorker):
    def init_device(self):
        """The ranks have been joined already."""
        self.device = CUDA
        self.init_snapshot = MemorySnapshot(device=CUDA)
        self.requested_memory = self.init_snapshot.total_memory // 2
        self._init_workspace_and_model_runner()


class UnbuiltLibrary(mock.MagicMock):
    def _increment_mock_call(self, *args, **kwargs):
        """A record of the call would keep its tensors alive."""


def run_requests(engine, lengths, **sampling):
    options = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **sampling)
    for length in lengths:
        tokens = [length % 1000] * length
        hasher = engine.request_block_hasher
        engine.add_request(Request(str(length), tokens, options, None, block_hasher=hasher))
    while engine.scheduler.has_requests():
        engine.post_step(engine.step_fn()[1])


def engine_config(**arguments):
    with (
        mock.patch.object(type(current_platform), "device_count", return_value=MAX_DEVICES),
        # vLLM would inspect the model's class in a further process, which has no card.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda job: job()),
    ):
        return EngineArgs(
            **arguments,
            skip_tokenizer_init=True,
            load_format="dummy",
            worker_cls=f"{__name__}.Worker",
            distributed_executor_backend="mp",
            enable_flashinfer_autotune=False,
            enable_extensible_kv_cache=False,  # it maps pages through the driver
        ).create_engine_config()


@contextlib.contextmanager
def watching(ledger, config):
    def note_deep_gemm():
        ledger.faults.add(f"DeepGEMM is called by {traceback.extract_stack()[-2].name}")

    def attend(impl, q, cache, metadata, layer):
        if ledger.is_capturing and metadata.max_seq_len < config.model_config.max_model_len:
            ledger.faults.add("a graph is captured for less than the longest context")
        return forward_mqa(impl, q, cache, metadata, layer)

    def load_flashinfer(module):
        ledger.operators.add(f"flashinfer::{module.name}")
        return UnbuiltLibrary()

    forward_mqa = SparseMLAImpl.forward_mqa
    with (
        mock.patch("vllm.utils.deep_gemm._lazy_init", note_deep_gemm),
        mock.patch("flashinfer.jit.core.JitSpec.build_and_load", load_flashinfer),
        mock.patch.object(Merge, "check"),  # it compares values
        mock.patch.object(SparseMLAImpl, "forward_mqa", attend),
    ):
        yield


def describe_layers(config):
    layers = [x for x in config.compilation_config.static_forward_context.values() if is_mla(x)]
    holders = [x.impl for x in layers] + [x.indexer for x in layers if x.indexer]
    return {
        "layers": [f"{type(x).__name__} on {x.attn_backend.get_name()}" for x in layers],
        "choice_buffers": len({id(holder.topk_indices_buffer) for holder in holders}),
    }


def is_mla(layer):
    return isinstance(layer, MLAAttention)


def serve(ledger, with_stock_layer=False, **arguments):
    if with_stock_layer:
        sparse.PATCHES = ()
    config = engine_config(**arguments)
    set_custom_all_reduce(False)
    with contextlib.ExitStack() as stack:
        kernels = stack.enter_context(
            compile_launches(current_platform.get_device_capability().to_int())
        )
        stack.enter_context(watching(ledger, config))
        with set_current_vllm_config(config):
            stack.enter_context(as_rank(0, config, current_platform.get_device_communicator_cls()))
        engine = EngineCore(config, UniProcExecutor, collect_stats=False)
        ledger.peak_bytes = at_rest = ledger.live_bytes
        run_requests(engine, [config.model_config.max_model_len - 2 * NEW_TOKENS], temperature=0)
        run_requests(engine, [3, 100, 3000], top_p=0.9, top_k=20, logprobs=2)
    shared_bytes = defaultdict(int)
    for kernel in kernels:
        shared_bytes[kernel.name] = max(shared_bytes[kernel.name], kernel.metadata.shared)
    return {
        **describe_layers(config),
        "shared_bytes": shared_bytes,
        "operators": sorted(ledger.operators),
        "faults": sorted(ledger.faults),
        "step_bytes": ledger.peak_bytes - at_rest,
        "profiled_bytes": engine.model_executor.driver_worker.worker.peak_activation_memory,
    }
