"""Says once why a fused operator is not used."""

from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")


def is_fused(what: str, objection: str | None) -> bool:
    if objection:
        logger.info_once("hwplugin runs %s in plain torch, because %s.", what, objection)
    return objection is None


def is_faster(what: str, objection: str | None) -> bool:
    """For a faster path, whose simpler one is fused too."""
    if objection:
        logger.info_once("hwplugin does without %s for a layer, because %s.", what, objection)
    return objection is None
