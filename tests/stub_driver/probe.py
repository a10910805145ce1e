"""Run under the stub driver: builds vLLM's real MLA layer for each case, and reports on it.

Usage: python -m tests.stub_driver.probe MODEL REPORT
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.stub_driver.sparse_probe import describe_sparse_choices

CAPABILITY = divmod(int(os.environ["STUB_CAPABILITY"]), 10)
CHECKPOINT_EXECUTOR = "vllm.v1.executor.cuda_checkpoint_executor.CUDACheckpointExecutor"
CASES = {
    "auto": {},
    "fp8": {"kv_cache_dtype": "fp8"},
    "vllm": {"setting": "vllm"},
    "vllm fp8": {"setting": "vllm", "kv_cache_dtype": "fp8"},
    "triton": {"setting": "triton"},
    "torch": {"setting": "torch"},
    "flag": {"attention_backend": "TRITON_MLA"},
    "window": {"window": 64},
    "triton window": {"setting": "triton", "window": 64},
    "checkpoint executor": {"distributed_executor_backend": CHECKPOINT_EXECUTOR},
    "failed check": {"check": True, "setting": "triton"},
}


class GpuTensorsOnCpu(TorchFunctionMode):
    """The stub has no memory, and some of vLLM's modules allocate when they are imported."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") == "get_cuda_view_from_cpu_tensor":
            return args[0]
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


def describe_the_card_to_torch():
    """torch asks the CUDA runtime, which a stub cannot bring to life."""
    properties = SimpleNamespace(
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        name="Stub GPU",
        multi_processor_count=108,
        shared_memory_per_block_optin=99 << 10,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda device=None: properties


def build_layer(model, setting="auto", window=None, check=False, **engine_arguments):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention.mla_attention import MLAAttention
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention import selector

    from hwplugin.backends.cuda.worker import CudaWorker

    os.environ["HWPLUGIN_MLA_BACKEND"] = setting
    selector._cached_get_attn_backend.cache_clear()
    arguments = EngineArgs(model, dtype="bfloat16", skip_tokenizer_init=True, **engine_arguments)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"file://{sys.argv[2]}.store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        if check:  # no kernel can run on the stub, so this is a real failure
            worker = CudaWorker(config, local_rank=0, rank=0, distributed_init_method="")
            worker.device = torch.device("cpu")
            worker.model_runner = mock.Mock(intermediate_tensors=None)  # the layer is built below
            with mock.patch("torch._C._accelerator_setAllocatorSettings"):
                worker.load_model()
        layer = MLAAttention(
            num_heads=16,
            scale=0.1,
            qk_nope_head_dim=128,
            qk_rope_head_dim=64,
            v_head_dim=128,
            q_lora_rank=None,
            kv_lora_rank=512,
            kv_b_proj=ColumnParallelLinear(512, 16 * 256, bias=False),
            cache_config=config.cache_config,
            prefix="layers.0.attn",
            sliding_window=window,
        )
        spec = layer.get_kv_cache_config(config).spec
        builder = layer.attn_backend.get_builder_cls()
        if layer.attn_backend.get_name().startswith("HWPLUGIN"):
            builder(spec, [layer.layer_name], config, torch.device("cpu"))
    return config, {
        "backend": layer.attn_backend.get_name(),
        "impl": type(layer.impl).__module__,
        "graphs": builder.get_cudagraph_support(config, spec).name,
    }


def longest_decode_under_dcp(model):
    """Of our backend, with three drafts. One process stands for the group: nothing is exchanged."""
    from vllm.config import set_current_vllm_config

    drafts = {"method": "ngram_gpu", "num_speculative_tokens": 3}
    config, _ = build_layer(model, "triton", speculative_config=drafts)
    [layer] = config.compilation_config.static_forward_context.values()
    spec = layer.get_kv_cache_config(config).spec
    config.parallel_config.decode_context_parallel_size = 2
    with set_current_vllm_config(config):
        builder = layer.attn_backend.get_builder_cls()
        return builder(
            spec, [layer.layer_name], config, torch.device("cpu")
        ).reorder_batch_threshold


def compile_key():
    import vllm.envs
    from vllm.config.utils import hash_factors

    return hash_factors(vllm.envs.compile_factors())


def describe_dcp(communicator, config):
    def first_choice(direct=False, suspended=False):
        config.model_config.enable_nccl_comm_suspend = suspended
        manager = SimpleNamespace(direct_a2a=direct, use_a2a=direct)
        return communicator.automatic_dcp_merges(manager)[0]

    return {
        "suspended": first_choice(suspended=True),
        "direct": first_choice(direct=True),
        "default": first_choice(),
        "guards": communicator.matmul_reads_past_operands(),
    }


def describe_classes(config):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import get_tp_group, stateless_coordinator
    from vllm.platforms import current_platform
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from hwplugin.patch.catalogue import WORKER_PATCHES

    wrapper = WorkerWrapperBase(rpc_rank=0)
    ranks = {"local_rank": 0, "rank": 0, "distributed_init_method": ""}
    wrapper.init_worker([{"vllm_config": config, **ranks}])
    with set_current_vllm_config(config):
        communicator = resolve_obj_by_qualname(current_platform.get_device_communicator_cls())(
            get_tp_group().cpu_group, torch.device("cpu"), unique_name="dcp:0"
        )
        dcp = describe_dcp(communicator, config)
        wrapper.worker.device = torch.device("cpu")
        with mock.patch("torch.Stream"), mock.patch("torch.Event"), mock.patch("torch.cuda.Stream"):
            runner = wrapper.worker._make_model_runner()
    return {
        "elastic_accepts_communicator": stateless_coordinator.CudaCommunicator
        is type(communicator),
        "dcp": dcp,
        "is_cuda": current_platform.is_cuda(),
        "applied_patches": [patch.name for patch in WORKER_PATCHES if patch.is_applied()],
        "classes": [
            [f"{cls.__module__}.{cls.__name__}" for cls in type(instance).__mro__]
            for instance in (current_platform, wrapper.worker, runner, communicator)
        ],
    }


def main(model, report_path):
    report = {"compile_keys": {}, "workers": {}}
    describe_the_card_to_torch()
    with GpuTensorsOnCpu():
        for name, case in CASES.items():
            try:
                config, report[name] = build_layer(model, **case)
            except Exception as error:
                report[name] = {"error": f"{type(error).__name__}: {error}"}
            report["workers"][name] = config.parallel_config.worker_cls
            report["compile_keys"][name] = compile_key()
        report["longest decode under dcp"] = longest_decode_under_dcp(model)
        report.update(describe_classes(config))
        report["sparse"] = describe_sparse_choices(Path(report_path).parent)
    Path(report_path).write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
