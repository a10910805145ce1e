"""Answers HTTP 400 to a request that the capability table rules out, before it reaches a step."""

from collections.abc import Mapping

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from hwplugin.common.checks.usage import refuse_unsupported_config as refuse_unsupported_config
from hwplugin.common.checks.usage import usage_of
from hwplugin.topology import support


def refuse_unsupported_request(inputs: Mapping[str, object], backend: str) -> None:
    if inputs["type"] == "multimodal" and support.MEDIA.is_refused_on(backend):
        raise VLLMValidationError(f"{support.MEDIA.refusal(backend)} {support.MEDIA.remedy}")


def features_used(config: VllmConfig) -> dict[support.Feature, object]:
    usage = usage_of(config)
    return {feature: feature.is_used(usage) for feature in support.FEATURES if feature.is_used}
