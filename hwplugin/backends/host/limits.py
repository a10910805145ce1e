"""What the host backend cannot do, beside the portable layer's limits."""

from hwplugin.portable.limits import Limit

LIMITS = (
    Limit(
        "quantised checkpoints",
        "Use the model's bf16 or fp16 checkpoint.",
        lambda config: config.model_config.quantization,
    ),
)
