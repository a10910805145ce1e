"""The planner's rules, run on the engine's own config before any worker starts."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.topology.case import Case, Problem
from hwplugin.topology.checks.rules import NEEDS_HWPLUGIN, check_layout
from hwplugin.topology.models.reader import read_model
from hwplugin.topology.planner import nearest_by_rules
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.options import Options

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")


def refuse_broken_layout(config: "VllmConfig", backend: str, capability: Any) -> None:
    """Only a certain failure refuses, so that nothing which vLLM would run is blocked."""
    try:
        case = _case(config, backend, capability and capability.to_int())
    except BadInputError as error:
        logger.info_once("hwplugin does not check this model's layout: %s", error.cause)
        return
    # vLLM has checked the first from its own reading of the config, and logs the second.
    problems = [
        one for one in check_layout(case) if one.rule not in ("ep_on_dense", NEEDS_HWPLUGIN)
    ]
    if problems and _is_vllms_own_model(config, case):
        _refuse_certain(case, problems)
    for problem in problems:
        logger.warning_once("hwplugin doubts the layout %s: %s", str(case.layout), problem.message)


def _refuse_certain(case: Case, problems: list[Problem]) -> None:
    certain = [one.message for one in problems if one.is_certain and not one.is_warning]
    if certain:
        others = ", ".join(map(str, nearest_by_rules(case)))
        raise UnsupportedError(
            f"The layout {case.layout} cannot work. {' '.join(certain)}",
            f"These break no rule: {others}. `hwplugin plan` also says which fit.",
        )


def _is_vllms_own_model(config: "VllmConfig", case: Case) -> bool:
    """The rules describe vLLM's classes, not transformers' or another plugin's."""
    model = config.model_config
    if case.model.doubts or model.architecture != case.model.architecture:
        return False
    entry = model.registry.models.get(model.architecture)
    module = getattr(entry, "module_name", "")
    return module.startswith("vllm.") and not model.using_transformers_backend()


def _case(config: "VllmConfig", backend: str, capability: int | None) -> Case:
    parallel, multimodal = config.parallel_config, config.model_config.multimodal_config
    model = read_model(config.model_config.hf_config.to_dict())
    layout = Layout(
        parallel.tensor_parallel_size,
        parallel.pipeline_parallel_size,
        parallel.data_parallel_size,
        parallel.decode_context_parallel_size,
        parallel.enable_expert_parallel,
    )
    options = Options(
        kv_cache_dtype=config.cache_config.cache_dtype,
        mm_encoder_tp_mode=multimodal.mm_encoder_tp_mode if multimodal else "weights",
    )
    if parallel.prefill_context_parallel_size > 1:
        layout = replace(layout, dcp=1)  # under PCP it has other rules, which vLLM has checked
    return Case(model, layout, options, backend, capability)
