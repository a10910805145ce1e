"""The part of `probe` that asks vLLM's selector about sparse MLA, and builds the model's layer."""

import os
from unittest import mock

import torch

from tests.stub_driver import models

CACHE_TYPES = ("auto", "fp8_e4m3", "fp8_ds_mla")
OURS = "HWPLUGIN_TRITON_SPARSE_MLA"
OTHER_ARCHITECTURE = ["DeepseekV3ForCausalLM"]
CASES = {
    "triton": {"setting": "triton"},
    "torch": {"setting": "torch"},
    "our flag": {"attention_backend": OURS},
    "vllm's flag": {"setting": "triton", "attention_backend": "FLASHMLA_SPARSE"},
    "failed check": {"setting": "triton", "check": True},
    "failed check with flag": {"attention_backend": OURS, "check": True},
    "check": {"check": True},
    "other architecture": {"setting": "triton", "architectures": OTHER_ARCHITECTURE},
}


def make_config(model, **arguments):
    from vllm.engine.arg_utils import EngineArgs

    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda job: job()):
        return EngineArgs(model, skip_tokenizer_init=True, **arguments).create_engine_config()


def choose(model, setting="auto", dcp=1, check=False, architectures=None, **arguments):
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention import selector

    from hwplugin.common.attn.selection import backend_for
    from hwplugin.common.checks.preflight import confirm_mla_kernel
    from hwplugin.errors import UnsupportedError

    os.environ["HWPLUGIN_MLA_BACKEND"] = setting
    selector._cached_get_attn_backend.cache_clear()
    config = make_config(model, **arguments)
    config.parallel_config.decode_context_parallel_size = dcp  # the stub has one card
    if architectures:
        config.model_config.model_arch_config.architectures = architectures
    if check:  # no kernel can run on the stub, so this is a real failure
        try:
            confirm_mla_kernel(config, torch.device("cpu"), fallback="vllm")
        except UnsupportedError as error:
            return str(error)
    with set_current_vllm_config(config):
        try:
            return backend_for(config, is_sparse=True).get_name()
        except ValueError:
            return None


def cache_under_dcp(model, cache):
    from vllm.platforms import current_platform

    config = make_config(model, kv_cache_dtype=cache)
    parallel = config.parallel_config
    parallel.tensor_parallel_size = parallel.decode_context_parallel_size = 4
    current_platform.check_and_update_config(config)
    return config.cache_config.cache_dtype


def build_layer(model):
    """By the name through which vLLM's model builds it."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import get_model_architecture
    from vllm.models.deepseek_v32.nvidia import model as nvidia
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("meta"))
    choose(model)
    config = make_config(model, hf_overrides={"quantization_config": None})
    get_model_architecture(config.model_config)  # as the loader does
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        torch.device("meta"),
        mock.patch("torch.accelerator.current_device_index", return_value=0),
        mock.patch.multiple(torch, Stream=mock.Mock, Event=mock.Mock),
    ):
        layer = nvidia.DeepseekV32Attention(
            vllm_config=config,
            config=config.model_config.hf_config,
            prefix="layers.0",
            topk_indices_buffer=torch.empty(64, 2048, dtype=torch.int32),
        )
    return [type(layer).__name__, type(layer.indexer).__name__, layer.attn_backend.get_name()]


def describe_sparse_choices(folder):
    model = models.write("deepseek-v3.2", folder)
    layouts = [
        {"dcp": dcp, "cache": cache}
        | {x: choose(model, x, dcp, kv_cache_dtype=cache) for x in ("auto", "vllm")}
        for dcp in (1, 4)
        for cache in CACHE_TYPES
    ]
    cases = {name: choose(model, **case) for name, case in CASES.items()}
    glm = models.write("glm-fp8", folder)  # for DeepSeek, vLLM takes bfloat16 for auto
    caches = [cache_under_dcp(glm, cache) for cache in ("auto", "bfloat16")]
    return {"layouts": layouts, "dcp caches": caches, "layer": build_layer(model), **cases}
