"""What hwplugin assumes of vLLM beyond its public interface.

The runner kernels' signatures are held by tests/ut/runner_kernels/test_contract.py.
"""

import ast
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import vllm

import hwplugin
from hwplugin.common.checks import requests
from hwplugin.common.parallel import dcp
from hwplugin.patch import catalogue, platform
from hwplugin.patch.registry import ABSENT, OPAQUE, signature_of
from tests import emulator
from tests.environment import REPOSITORY, child_environment

HAS_TORCH_NPU = importlib.util.find_spec("torch_npu") is not None
# tests/e2e/test_cuda_selection.py loads the first, and the last test here the others.
UNIMPORTABLE = ("hwplugin.backends.cuda.platform",)
if not HAS_TORCH_NPU:
    UNIMPORTABLE += ("hwplugin.backends.ascend", "torch_npu")
PATCHES = [patch for patch in catalogue.PATCHES if not patch.replacement.startswith(UNIMPORTABLE)]
NODES = [
    node
    for path in (REPOSITORY / "hwplugin").rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
]
MLA_LAYERS = (
    "model_executor/layers/attention/mla_attention.py",
    "models/deepseek_v32/attention.py",
    "models/kimi_k3/nvidia/mla.py",
)
_SHARED_EXPERTS = "vllm.model_executor.layers.fused_moe.runner.shared_experts:SharedExperts"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_BLOCK_TABLES = "vllm.v1.worker.gpu.block_table:BlockTables"
_DELTA_NET = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
_LORA = "vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase"
_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
# Each private name that we use or override, and the module or class whose source defines it.
PRIVATE_NAMES = {
    **dict.fromkeys(
        (
            *("_DEFAULT_NUM_THREADS", "_has_packed_cache", "_layer_specs", "_logical_num_blocks"),
            *("_handle_failed_transfer", "_log_failure", "_recv_failures", "_remote_stages"),
            *("_nixl_handshake", "_sync_block_size_with_kernel"),
        ),
        f"{_NIXL}.base_worker",
    ),
    **dict.fromkeys(
        ("_build_save_meta", "_handshake_data", "_kv_cache_manager", "_reqs_need_save"),
        f"{_NIXL}.base_scheduler",
    ),
    "_read_blocks_for_req": f"{_NIXL}.pull_worker",
    "_apply_lora_projection": "vllm.model_executor.layers.attention:MLAAttention",
    "_cached_get_attn_backend": "vllm.v1.attention.selector",
    "_compat_backend_name": f"{_NIXL}.base_worker",
    "_compute_num_kv_splits": "vllm.v1.attention.backends.mla.triton_mla",
    "_cudagraph_support": "vllm.v1.attention.backend:AttentionMetadataBuilder",
    "_determine_shared_experts_order": _SHARED_EXPERTS,
    "_disable_shared_experts_overlap": _SHARED_EXPERTS,
    "_enum": "vllm.platforms.interface:Platform",
    "_forward_impl": "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner",
    "_is_remote_reader": "vllm.distributed.device_communicators.shm_broadcast:MessageQueue",
    "_init_workspace_and_model_runner": _WORKER,
    "_k_scale": "vllm.v1.attention.backend:AttentionLayer",
    "_make_model_runner": _WORKER,
    "_match_cos_sin_cache_dtype": "vllm.model_executor.layers.rotary_embedding.base",
    "_maybe_get_memory_pool_context": _WORKER,
    "_num_dirty_rows": _BLOCK_TABLES,
    "_output": _SHARED_EXPERTS,
    "_output_projection": _DELTA_NET,
    "_prepare_weights": "vllm.model_executor.model_loader.default_loader:DefaultModelLoader",
    "_run_in_subprocess": "vllm.model_executor.models.registry",
    "_sample_random": "vllm.v1.worker.gpu.sample.sampler:Sampler",
    "_sampler_indices": _LORA,
    "_select_full_linear_output": _LORA,
    "_sliding_window_reach": _BLOCK_TABLES,
    "_slot_mapping_enabled": _BLOCK_TABLES,
    "_token_lora_indices": _LORA,
    "_update_base_metadata": _LORA,
    "_use_flashinfer_concat_mla_k": "vllm.model_executor.layers.attention.mla_attention",
    "_validate_triton": _WORKER,
    "_verify": "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler",
    "_vllm_config": "vllm.model_executor.layers.attention:MLAAttention",
    "_warmup_block_counter": "vllm.v1.worker.gpu.warmup",
}
# Python's, torch's and torch_npu's, which the engine tests run.
NOT_VLLMS = {
    "_C",
    "_asdict",
    "_exit",
    "_get_backend",
    "_is_mkldnn_bf16_supported",
    "_is_mkldnn_fp16_supported",
    "_linear_pointwise",
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "_npu_paged_attention",
    "_npu_paged_attention_splitfuse_v2",
    "_npu_reshape_and_cache",
    "_reorder_linear_weight",
    "_replace",
    "_resource_tracker",
    "_stop",
    "_weak_ref_tensor",
}


def subclasses_of_vllm():
    for module in pkgutil.walk_packages(hwplugin.__path__, "hwplugin."):
        if not module.name.startswith(UNIMPORTABLE):
            for cls in vars(importlib.import_module(module.name)).values():
                if inspect.isclass(cls) and cls.__module__ == module.name and vllm_bases(cls):
                    yield cls


def vllm_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("vllm.")]


def passes_on_the_rest(function):
    kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    return kinds >= {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


@pytest.mark.parametrize(("name", "owner"), PRIVATE_NAMES.items())
def test_a_private_name_is_where_we_expect_it(name, owner):
    source = inspect.getsource(pkgutil.resolve_name(owner))
    assert re.search(rf"def {name}\(|\b{name}(:| =) ", source)


def test_every_private_name_that_we_rely_on_is_listed():
    attributes = [node for node in NODES if isinstance(node, ast.Attribute)]
    defined = {node.name for node in NODES if isinstance(node, ast.FunctionDef)}
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    defined |= {
        node.id for node in NODES if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    borrowed = {node.attr for node in attributes} - defined
    overridden = {
        name
        for cls in subclasses_of_vllm()
        for name in vars(cls)
        if name != "_abc_impl" and any(hasattr(base, name) for base in vllm_bases(cls))
    }
    imported = {
        alias.name
        for node in NODES
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm")
        for alias in node.names
    }
    used = set(filter(is_private, borrowed | overridden | imported)) - NOT_VLLMS
    assert used - set(PRIVATE_NAMES) == set()


def test_overrides_take_the_parameters_of_what_they_override():
    mismatches, compared = [], 0
    for cls in subclasses_of_vllm():
        for name in vars(cls):
            ours, theirs = getattr(cls, name, None), getattr(vllm_bases(cls)[0], name, None)
            if inspect.isroutine(ours) and inspect.isroutine(theirs) and name != "__init__":
                compared += 1
                mine, base = signature_of(ours), signature_of(theirs)
                if mine != base and not passes_on_the_rest(ours) and base != "(self, args, kwargs)":
                    mismatches.append(f"{cls.__name__}.{name}{mine}")
    assert mismatches == []
    assert compared > 50


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_a_patch_fits_its_target_and_can_be_undone(patch):
    assert not patch.is_applied(), "importing hwplugin must patch nothing"
    replacement = pkgutil.resolve_name(patch.replacement)
    if isinstance(replacement, staticmethod):  # as its owner hands it out
        replacement = replacement.__func__
    if patch.target.startswith("vllm") and patch.signature not in (ABSENT, OPAQUE):
        found = signature_of(replacement)
        assert found == patch.signature or found.endswith("args, kwargs)")
    try:
        patch.apply()
        assert pkgutil.resolve_name(patch.target) is replacement
    finally:
        patch.undo()
    patch.check()


def test_registered_names_are_the_ones_that_vllm_looks_up():
    for attention in catalogue.ATTENTION_BACKENDS:
        if not attention.path.startswith(UNIMPORTABLE):
            assert pkgutil.resolve_name(attention.path).get_name() == attention.name
    for layer in catalogue.LAYERS:
        if not layer.path.startswith(UNIMPORTABLE):
            assert vllm_bases(pkgutil.resolve_name(layer.path))[0].__name__ == layer.name


def test_the_ray_patch_keeps_vllms_own_variables():
    patch = platform.distributed.RAY_SETTINGS
    assert set(pkgutil.resolve_name(patch.target)) < pkgutil.resolve_name(patch.replacement)


def test_every_weight_of_an_mla_matmul_is_guarded():
    sources = (Path(vllm.__file__).parent / path for path in MLA_LAYERS)
    pattern = r"self\.(W_U[KV]\w*)"
    weights = {name for path in sources for name in re.findall(pattern, path.read_text())}
    assert weights == set(dcp.MATMUL_WEIGHTS)


def test_request_limits_equal_the_samplers_buffers():
    from vllm.v1.worker.gpu.sample import logit_bias

    assert requests.MAX_ALLOWED_TOKEN_IDS == logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS
    assert requests.MAX_LOGIT_BIAS_TOKENS == logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS
    assert requests.MAX_STOP_TOKEN_IDS == logit_bias.MAX_NUM_STOP_TOKEN_IDS


@pytest.mark.skipif(HAS_TORCH_NPU, reason="the tests above have covered the Ascend backend")
def test_all_this_holds_for_the_ascend_backend():
    settings = {**emulator.environment(), "HWPLUGIN_BACKEND": "ascend"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
        __file__,
    ]
    result = subprocess.run(
        command, env=child_environment(**settings), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
