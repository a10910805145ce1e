"""Between them, these checkpoints have each part of ModelSlim's format that is served."""

from functools import partial

from tests.e2e.quantised.msmodelslim import INT8_CACHE, QUAROT, SHIFTED_NORMS, linear, quantise

RECIPES = {
    # As Huawei quantises DeepSeek-V3.2, GLM-5 and Kimi.
    "rotated experts": partial(
        quantise,
        "qwen3_moe",
        [QUAROT, linear("W8A8", "*self_attn*"), linear("W8A8_DYNAMIC", "*mlp.experts*")],
    ),
    # The static scales of a model that is not bfloat16 are saved as integers.
    "shifted norms": partial(
        quantise,
        "qwen3",
        [SHIFTED_NORMS, linear("W8A8", "*self_attn*"), linear("W8A8_MIX", "*mlp*"), INT8_CACHE],
        dtype="float32",
    ),
    "w8a16": partial(quantise, "qwen3_moe", [linear("W8A16", "*self_attn*", "*mlp.experts*")]),
    "w4a8": partial(
        quantise,
        "qwen3_moe",
        [linear("W8A8_DYNAMIC", "*self_attn*"), linear("W4A8_DYNAMIC", "*mlp.experts*")],
        # So that the experts weigh as much in the output as attention does.
        moe_intermediate_size=128,
        norm_topk_prob=True,
    ),
}
