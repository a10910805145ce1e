"""What verify.py runs in a process of its own.

vLLM is imported late throughout, because the card must be described first.
"""

import argparse
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import pydantic
import torch

from hwplugin.diagnostics.meta_device.stand_ins import absent_card, as_rank
from hwplugin.errors import HwpluginError
from hwplugin.topology.machines.devices import GIB, Device

# These tell of this machine or of the stand-ins, whoever raises them.
BREAKDOWNS = (ImportError, AttributeError, OSError, MemoryError)
# They say which numbers do not divide, and their caller says what the numbers are.
DIVISION_HELPERS = ("divide", "ensure_divisibility")


def build_all(device: dict[str, Any], trust: bool, commands: list[list[str]]) -> list[Any]:
    with absent_card(Device.model_validate(device)):
        from hwplugin.common.platform import PluginPlatform

        # That hook prepares real workers and applies our own rules. Here, vLLM's are asked for.
        del PluginPlatform.check_and_update_config
        # vLLM would inspect a model's class in a further process, which has no card described.
        with mock.patch(
            "vllm.model_executor.models.registry._run_in_subprocess", lambda job: job()
        ):
            parser = _serve_parser()
            return [_answer(parser, words, trust) for words in commands]


def _serve_parser() -> argparse.ArgumentParser:
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> None:
        raise argparse.ArgumentError(None, message)

    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    return parser


def _answer(parser: argparse.ArgumentParser, words: list[str], trust: bool) -> dict[str, Any]:
    try:
        arguments = parser.parse_args(words)
    except (argparse.ArgumentError, ValueError) as error:
        return {"bad_arguments": str(error)}
    try:
        config = _engine_config(arguments, trust)
        parallel = config.parallel_config
        ranks_per_stage = parallel.world_size // parallel.pipeline_parallel_size
        # The first rank of a stage is its fullest: it takes the spare experts.
        first_ranks = range(0, parallel.world_size, ranks_per_stage)
        weights, cache = max(_build(config, rank) for rank in first_ranks)
    except HwpluginError as limit:
        return {"backend_limit": str(limit)}
    except Exception as error:
        if _is_refusal(error):
            return {"valid": False, "error": _describe(error)}
        return {"failure": _describe(error)}
    sizes = {"weights_gib": weights / GIB, "kv_bytes_per_token": cache}
    return {"valid": True, "is_quantised": bool(config.model_config.quantization), **sizes}


def _engine_config(arguments: argparse.Namespace, trust: bool) -> Any:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    settings = {
        "model": arguments.model_tag,
        "trust_remote_code": trust,
        "skip_tokenizer_init": True,
        "load_format": "dummy",
        "enforce_eager": True,
        "distributed_executor_backend": "mp",
        "worker_cls": current_platform.worker_class,
    }
    vars(arguments).update(settings)
    config = EngineArgs.from_cli_args(arguments).create_engine_config()
    if config.parallel_config.data_parallel_size > 1 and not config.model_config.is_moe:
        config.parallel_config.reconfigure_for_independent_dp_rank()
    return config


def _build(config: Any, rank: int) -> tuple[int, int]:
    """The bytes of one rank's parameters, and of one token in its cache."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.kv_cache_interface import AttentionSpec
    from vllm.v1.worker.cp_utils import check_attention_cp_compatibility
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    # It lists the layers of the stage that was built before.
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config), as_rank(rank, config):
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            model = initialize_model(config)
        check_attention_cp_compatibility(config)
        specs = [layer.spec for layer in get_kv_cache_layer_configs(config).values()]
    per_token = (
        spec.unpadded_page_size_bytes / spec.block_size
        for spec in specs
        if isinstance(spec, AttentionSpec)
    )
    return sum(parameter.nbytes for parameter in model.parameters()), round(sum(per_token))


def _is_refusal(error: Exception) -> bool:
    """A failed validation, or in vLLM's own source a raise, an assert or a shard of size zero."""
    if isinstance(error, pydantic.ValidationError):
        return True
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, BREAKDOWNS) or not _source(frame).startswith("vllm/"):
        return False
    return isinstance(error, ZeroDivisionError) or (frame.line or "").startswith(
        ("raise", "assert")
    )


def _describe(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, pydantic.ValidationError):
        # The validator's own exception knows its line, and does not list the whole config.
        fault = error.errors()[0]
        if isinstance(cause := fault.get("ctx", {}).get("error"), Exception):
            return _describe(cause)
        return f"{error.title}.{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    places = [frame for frame in frames if _source(frame).startswith("vllm/")] or frames
    place = ([frame for frame in places if frame.name not in DIVISION_HELPERS] or places)[-1]
    message = " ".join(str(error).split())
    if not message or place is not places[-1] or isinstance(error, ZeroDivisionError):
        message = f"{message} in `{place.line}`".removeprefix(" in ")
    return f"{type(error).__name__}: {message} ({_source(place)}:{place.lineno})"


def _source(frame: traceback.FrameSummary) -> str:
    import vllm

    path, package = Path(frame.filename), Path(vllm.__file__).parent
    return str(path.relative_to(package.parent)) if path.is_relative_to(package) else path.name
