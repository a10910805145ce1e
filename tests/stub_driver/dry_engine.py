"""vLLM's engine core over our CUDA worker, for `dry_run`."""

import contextlib
from unittest import mock

from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request

from hwplugin.backends.cuda.worker import CudaWorker
from hwplugin.common.ranks import roll_call
from hwplugin.kernels.dcp.cases import MergeCase
from tests.stub_driver import watchers

NEW_TOKENS = 6
LONG_PROMPT = 32768 - 2 * NEW_TOKENS


def run_requests(engine, lengths, **sampling):
    options = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **sampling)
    for length in lengths:
        tokens = [length % 1000] * length
        hasher = engine.request_block_hasher
        engine.add_request(Request(str(length), tokens, options, None, block_hasher=hasher))
    while engine.scheduler.has_requests():
        engine.post_step(engine.step_fn()[1])


def engine_config(arguments):
    """With the defaults of `vllm serve`."""
    # vLLM would inspect the model's class in a further process, which has no card.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda job: job()):
        flags = EngineArgs(**arguments, skip_tokenizer_init=True, load_format="dummy")
        return flags.create_engine_config(UsageContext.OPENAI_API_SERVER)


@contextlib.contextmanager
def without_comparisons():
    """Meta tensors have no values."""
    with (
        mock.patch.object(roll_call, "try_a_collective"),
        mock.patch.object(MergeCase, "describe_mismatch", return_value=None),
    ):
        yield


def describe_layers(config):
    layers = watchers.mla_layers(config)
    indexers = [layer.indexer for layer in layers if getattr(layer, "indexer", None)]
    holders = [layer.impl for layer in layers] + indexers if indexers else []
    return {
        "layers": [f"{type(x).__name__} on {x.get_attn_backend().get_name()}" for x in layers],
        "choice_buffers": len({id(holder.topk_indices_buffer) for holder in holders}),
        "direct_workspace": any(x.dcp_manager and x.dcp_manager.direct_a2a for x in layers),
    }


def serve(ledger, arguments):
    config, launches = engine_config(arguments), {}

    def watch_an_indexed_layer(result, worker):
        merges.clear()  # of the start-up check
        layers = [x for x in watchers.mla_layers(config) if getattr(x, "indexer", None)]
        if layers:
            launches["layer"] = watchers.layer_launches(ledger, layers[0])

    operands = watchers.matmul_operands(ledger, config)
    with (
        without_comparisons(),
        watchers.graph_metadata(ledger, config) as compared,
        watchers.our_merges() as merges,
        watchers.observing(CudaWorker, "load_model", watch_an_indexed_layer),
    ):
        engine = EngineCore(config, UniProcExecutor, collect_stats=False)
        memory = ledger.memory
        memory.peak_bytes = at_rest = memory.live_bytes
        run_requests(engine, [LONG_PROMPT], temperature=0)
        run_requests(engine, [3, 100, 3000], top_p=0.9, top_k=20, logprobs=2)
        run_requests(engine, [4, 50], top_p=0.9, top_k=20)
    worker = engine.model_executor.driver_worker.worker
    return {
        **describe_layers(config),
        "merges": sorted(merges),
        "compared_metadata": sorted(compared),
        "disjoint_operands": {name: all(seen) for name, seen in operands.items()},
        "layer_launches": launches.get("layer", {}),
        "step_bytes": memory.peak_bytes - at_rest,
        "spare_bytes": memory.limit_bytes - memory.peak_bytes,
        "mapped_bytes": memory.mapped_bytes,
        "profiled_bytes": worker.peak_activation_memory,
    }
