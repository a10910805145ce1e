"""Well-known checkpoints, by what each asks of a backend. The capability table does the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hwplugin.hardware.abilities import Level
from hwplugin.hardware.records import Chip
from hwplugin.topology import support
from hwplugin.topology.usage import Usage, Weights

# A model's evidence is that of its least proven feature.
_WEAKEST_FIRST = (Level.UNTESTED, Level.COMPILED, Level.STOCK, Level.EMULATED, Level.ENGINE)


@dataclass(frozen=True)
class KnownModel:
    name: str
    example: str  # a hub id
    usage: Usage


@dataclass(frozen=True)
class Answer:
    level: Level
    obstacles: tuple[support.Feature, ...] = ()


def known_models() -> list[KnownModel]:
    """Served with no flag, and whatever variables are set here."""
    dense = Usage(mla_kernels="auto", dcp_merge="auto", has_launch_mode=False)
    mla = replace(dense, is_mla=True)
    sparse = replace(mla, is_sparse=True, has_our_indexer=True)
    hybrid = replace(dense, is_hybrid=True, has_delta_net=True)

    def quantised(usage: Usage, weights: Weights = Weights.FP8) -> Usage:
        return replace(usage, weights=weights)

    def seeing(usage: Usage) -> Usage:
        return replace(usage, has_images=True)

    rows: Mapping[str, tuple[str, Usage]] = {
        "DeepSeek-V3 and R1, as published in FP8": ("deepseek-ai/DeepSeek-V3", quantised(mla)),
        "DeepSeek-V3 and R1, converted to bf16": ("", mla),
        "DeepSeek-V3.2, as published in FP8": ("deepseek-ai/DeepSeek-V3.2", quantised(sparse)),
        "DeepSeek-V3.2, converted to bf16": ("", sparse),
        "DeepSeek-V3, V3.2 and GLM-5 in compressed-tensors W8A8": (
            "",
            replace(sparse, weights=Weights.DYNAMIC_W8A8),
        ),
        "DeepSeek-V3, V3.2 and GLM-5 in ModelSlim W8A8 or W4A8": (
            "",
            replace(sparse, weights=Weights.MODELSLIM),
        ),
        "DeepSeek-V4": (
            "deepseek-ai/DeepSeek-V4-Flash",
            quantised(replace(sparse, has_our_indexer=False)),
        ),
        "GLM-5 in bf16": ("", sparse),
        "GLM-5 in FP8": ("zai-org/GLM-5-FP8", quantised(sparse)),
        "gpt-oss, as published in MXFP4": ("openai/gpt-oss-120b", quantised(dense, Weights.OTHER)),
        "gpt-oss, converted to bf16": ("", dense),
        "Kimi-K2.5": ("moonshotai/Kimi-K2.5", quantised(seeing(mla), Weights.INT4)),
        "Kimi-K3": (
            "moonshotai/Kimi-K3",
            quantised(replace(seeing(mla), is_hybrid=True), Weights.OTHER),
        ),
        "Llama 3": ("meta-llama/Meta-Llama-3.1-70B", dense),
        "MiniMax-M2.5": ("MiniMaxAI/MiniMax-M2.5", quantised(dense)),
        "Mixtral": ("mistralai/Mixtral-8x7B-v0.1", dense),
        "Qwen3, dense and MoE, in bf16": ("Qwen/Qwen3-235B-A22B", dense),
        "Qwen3 in FP8": ("Qwen/Qwen3-235B-A22B-FP8", quantised(dense)),
        "Qwen3 in ModelSlim W8A8 or W4A8": ("", replace(dense, weights=Weights.MODELSLIM)),
        "Qwen3-VL": ("Qwen/Qwen3-VL-30B-A3B-Instruct", seeing(dense)),
        "Qwen3.5 and Qwen3-Next": ("Qwen/Qwen3.5-397B-A17B", seeing(hybrid)),
        "Qwen3-Embedding, and BERT embedding and reranking models": (
            "",
            replace(dense, is_pooling=True),
        ),
    }
    return [KnownModel(name, *row) for name, row in rows.items()]


def answer_for(model: KnownModel, chip: Chip) -> Answer:
    if obstacles := support.refused(model.usage, chip):
        return Answer(Level.REFUSED, tuple(obstacles))
    levels = {chip.level(one.ability) for one in support.used_by(model.usage) if one.ability}
    return Answer(min(levels, key=_WEAKEST_FIRST.index))
