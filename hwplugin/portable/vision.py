"""Tries a model's vision tower at start-up, so that no request is the first to find it broken."""

from PIL import Image
from vllm.config import VllmConfig
from vllm.config.multimodal import ImageDummyOptions
from vllm.logger import init_logger
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalKwargsItem, VisionChunkImage
from vllm.multimodal.processing import BaseMultiModalProcessor, TimingContext
from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

from hwplugin.errors import UnsupportedError
from hwplugin.topology.support import TEXT_ALONE

logger = init_logger(f"vllm.{__name__}")

IMAGE_KINDS = ("image", "vision_chunk")  # the second is Kimi-K2.5's name
TRIAL_PIXELS = 224  # each way. vLLM's own trial is the largest image, and takes a CPU minutes.


def try_an_image(config: VllmConfig, encoder: EncoderRunner, backend: str) -> None:
    processor = MULTIMODAL_REGISTRY.create_processor(config.model_config)
    allowed = {name for name, most in processor.info.allowed_mm_limits.items() if most}
    if others := " or ".join(sorted(allowed.difference(IMAGE_KINDS))):
        logger.warning("hwplugin's %s backend will refuse a request with %s.", backend, others)
    kind = next((kind for kind in IMAGE_KINDS if kind in allowed), None)
    if kind is None:
        return
    try:
        encoder.execute_mm_encoder([(kind, _small_image(processor, kind))])
    except Exception as error:  # a tower may call any of CUDA's or Triton's kernels
        raise UnsupportedError(
            f"hwplugin's {backend} backend cannot run this model's vision tower: "
            f"{type(error).__name__}: {error}",
            TEXT_ALONE,
        ) from error
    logger.info("hwplugin ran the vision tower on a trial image.")


def _small_image(processor: BaseMultiModalProcessor, kind: str) -> MultiModalKwargsItem:
    image = Image.new("RGB", (TRIAL_PIXELS, TRIAL_PIXELS))
    item = image if kind == "image" else VisionChunkImage(type="image", image=image, uuid=None)
    context = processor.info.ctx.model_config.max_model_len
    size = ImageDummyOptions(count=1, width=TRIAL_PIXELS, height=TRIAL_PIXELS)
    # That gives the prompt. Not every model obeys the size, so the image is our own.
    inputs = processor.get_dummy_inputs(context, mm_counts={kind: 1}, mm_options={kind: size})
    inputs.mm_data_items = processor.info.parse_mm_data({kind: [item]})
    return processor.apply(inputs, timing_ctx=TimingContext(enabled=False))["mm_kwargs"][kind][0]
