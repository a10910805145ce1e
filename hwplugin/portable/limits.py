"""Answers HTTP 400 to a request that the capability table rules out, before it reaches a step."""

from collections.abc import Mapping, Sized

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from hwplugin.common.checks.usage import refuse_unsupported_config as refuse_unsupported_config
from hwplugin.common.checks.usage import usage_of
from hwplugin.common.transfer.params import REMEDY, objection
from hwplugin.hardware.records import Backend
from hwplugin.portable.vision import IMAGE_KINDS
from hwplugin.topology import support
from hwplugin.topology.machines.smi import installed_chip


def refuse_unsupported_request(inputs: Mapping[str, object], backend: str) -> None:
    media = inputs.get("mm_placeholders")
    if not isinstance(media, Mapping):
        return
    for kind in media:
        feature = support.IMAGES if kind in IMAGE_KINDS else support.MEDIA
        if media[kind] and feature.is_refused_by(chip := installed_chip(Backend(backend))):
            raise VLLMValidationError(f"{feature.refusal(backend, chip)} {feature.remedy}")


def refuse_bad_transfer(inputs: Mapping[str, object], options: object) -> None:
    params = (getattr(options, "extra_args", None) or {}).get("kv_transfer_params")
    prompt = inputs.get("prompt_token_ids")
    if cause := objection(params, len(prompt) if isinstance(prompt, Sized) else None):
        raise VLLMValidationError(f"{cause} {REMEDY}", parameter="kv_transfer_params")


def features_used(config: VllmConfig) -> dict[support.Feature, object]:
    """Kept for callers of an earlier release."""
    usage = usage_of(config)
    return {feature: feature.is_used(usage) for feature in support.FEATURES if feature.is_used}
