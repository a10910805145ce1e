"""One layout of one model on one kind of device, and what vLLM derives from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType

from hwplugin import envs
from hwplugin.hardware.catalogue import record_of
from hwplugin.hardware.records import WEIGHT_ONLY_MATMUL, BackendRecord, Chip
from hwplugin.topology.models import converted, modelslim
from hwplugin.topology.models.model import Experts, Matrix, Model, Split, Stage
from hwplugin.topology.models.quantisation import OUTPUT_HEAD, Format, Scheme, ceil_div
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.options import PACKED_ON_SM120, Options
from hwplugin.topology.serving.transfer import takes_block_format
from hwplugin.topology.support import SPARSE_ARCHITECTURES
from hwplugin.topology.usage import DUMMY_WEIGHTS, Weights, asks_for_graphs

AMPERE, HOPPER, BLACKWELL, WORKSTATION_BLACKWELL = 8, 9, 10, 12  # major compute capabilities
VOCAB_PADDING = 64
BYTE_BITS = 8
FP8_TRITON_CAPABILITY = 89
BFLOAT16_CAPABILITY = 80
FP8_BLOCK = 128
_DTYPE_NAMES = MappingProxyType({"half": "float16", "float": "float32"})
# What vLLM calls the inputs of a vision tower, by the start of the architecture's name.
_USUAL_MEDIA = ("image", "video")
_MEDIA = MappingProxyType(
    {
        **dict.fromkeys(
            ("Gemma3For", "Llama4", "Mistral3", "Pixtral", "KimiK3", "KimiVL"), ("image",)
        ),
        "KimiK25": ("vision_chunk",),
    }
)


@dataclass(frozen=True)
class Problem:
    rule: str
    message: str
    is_warning: bool = False
    is_certain: bool = True  # no kernel choice or other option gets round it


@dataclass(frozen=True)
class Case:
    model: Model
    layout: Layout
    options: Options
    backend: str
    capability: int | None = None  # 9.0 is 90
    chip_name: str | None = None  # by default, the backend's first chip

    @property
    def hardware(self) -> BackendRecord:
        return record_of(self.backend)

    @property
    def chip(self) -> Chip:
        return self.hardware.chip(self.chip_name)

    @property
    def has_cache_groups(self) -> bool:
        """The connector for our block format turns them off."""
        has_our_connector = takes_block_format(self.options.kv_transfer_config, self.backend)
        return self.hardware.has_cache_groups and not has_our_connector

    @property
    def wants_graphs(self) -> bool:
        switch = self.hardware.graphs_switch
        if switch is None or self.options.declines_graphs:
            return False
        return asks_for_graphs(switch.under(self.options.environment))

    @property
    def replays_graphs(self) -> bool:
        """Attention that runs in plain torch rules them out."""
        has_windows = any(cache.window for cache in self.model.caches)
        is_sharded_sparse = self.model.is_sparse and self.layout.dcp > 1
        return self.wants_graphs and not (has_windows or is_sharded_sparse)

    @property
    def may_use_prolog(self) -> bool:
        switch = self.hardware.prolog_switch
        is_bfloat16 = self.options.dtype in ("auto", "bfloat16")
        fits = self.model.is_mla and self.model.hidden in self.hardware.prolog_hidden_sizes
        is_on = switch is not None and switch.under(self.options.environment).get()
        return is_on and is_bfloat16 and fits

    @property
    def holds_floats(self) -> bool:
        """Whatever the checkpoint has. vLLM alone makes floats for ModelSlim's dummy weights."""
        is_modelslim = self.model.quantisation == modelslim.METHOD
        if self.converts and self.options.load_format == DUMMY_WEIGHTS:
            return True
        return self.hardware.decodes_weights or (is_modelslim and self.hardware.has_vllms_kernels)

    @property
    def converts(self) -> bool:
        return self.model.weights in converted.FORMATS and not self.hardware.has_vllms_kernels

    def as_held(self, scheme: Scheme | None, name: str = "") -> Scheme | None:
        """The form that a stored matrix has on the device. None is floats."""
        if scheme is None or self.holds_floats:
            return None
        if not self.hardware.has_vllms_kernels and name.endswith(("kv_b_proj", OUTPUT_HEAD)):
            return None
        if scheme.bits < BYTE_BITS and WEIGHT_ONLY_MATMUL in self.chip.lacks:
            return None
        if not self.converts:
            return scheme
        if self.model.weights is Weights.FP8:
            return Scheme(Format.INT, 8, scale_bytes=self.dtype_bytes)
        scale_bytes = self.dtype_bytes * (1 + scheme.has_zeros)
        return replace(scheme, scale_bytes=scale_bytes, regroups=True)

    @property
    def generation(self) -> int | None:
        return self.capability and self.capability // 10

    @property
    def has_bfloat16(self) -> bool:
        """By a GPU's capability. The capability table says it of other chips."""
        return self.capability is None or self.capability >= BFLOAT16_CAPABILITY

    @cached_property
    def dtype(self) -> str:
        """With `auto`, vLLM takes the narrowest type that both the card and the model allow."""
        asked, model = self.options.dtype, self.model
        if asked != "auto":
            return _DTYPE_NAMES.get(asked, asked)
        if not model.overflows_float16 and (model.dtype == "float16" or not self.has_bfloat16):
            return "float16"
        return "bfloat16" if self.has_bfloat16 else "float32"

    @property
    def dtype_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def allows_long_context(self) -> bool:
        text = envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN.under(self.options.environment).get()
        return text.lower() in ("1", "true")

    @property
    def layer_partition(self) -> list[int] | None:
        """The layers of each stage, if a variable names them. Empty if it names no numbers."""
        if self.layout.pp == 1:
            return None
        text = envs.VLLM_PP_LAYER_PARTITION.under(self.options.environment).get()
        try:
            return [int(count) for count in text.split(",")] if text else None
        except ValueError:
            return []

    def stages(self) -> list[Stage]:
        partition = self.layer_partition or ()
        return self.model.stages(self.layout.pp, self.options.has_drafts, partition)

    @property
    def pads_expert_blocks(self) -> bool:
        """Experts that are quantised as they load can be padded to whole blocks."""
        return self.model.quantisation == "fp8_per_block"

    @property
    def cache_dtype(self) -> str:
        asked = self.options.kv_cache_dtype
        if asked == "bfloat16" and self.model.family.takes_a_bfloat16_cache_for_auto:
            return "auto"
        is_fp8_by_default = self.model.has_fp8_cache or (
            self.model.family.caches_fp8_on_blackwell and self.generation == BLACKWELL
        )
        return "fp8_e4m3" if asked == "auto" and is_fp8_by_default else asked

    @property
    def has_our_indexer(self) -> bool:
        return self.model.architecture in SPARSE_ARCHITECTURES

    @property
    def lacks_vllms_sparse_backend(self) -> bool:
        if self.generation == HOPPER:
            return self.layout.dcp > 1 and self.cache_dtype == "fp8_e4m3"
        if self.generation == WORKSTATION_BLACKWELL:
            return self.layout.dcp > 1 or self.cache_dtype not in PACKED_ON_SM120
        return self.generation != BLACKWELL

    @property
    def padded_vocab(self) -> int:
        return round_up(self.model.vocab, VOCAB_PADDING)

    @property
    def takes_media(self) -> bool:
        """vLLM serves the text alone where a prompt may hold none of the tower's inputs."""
        name = self.model.architecture
        media = next((own for start, own in _MEDIA.items() if name.startswith(start)), _USUAL_MEDIA)
        is_unused = self.options.language_model_only or self.options.refused_media.issuperset(media)
        return self.model.has_vision and not is_unused

    @property
    def loads_tower(self) -> bool:
        return self.model.tower is not None and self.takes_media

    @property
    def splits_tower(self) -> bool:
        tower, rule = self.model.tower, self.model.family.tower
        if not tower or rule == "whole" or self.options.mm_encoder_tp_mode == "data":
            return False
        return rule == "refuses" or tower.heads % self.layout.tp == 0

    def shards(self, matrix: Matrix) -> int:
        """How many different parts of it the ranks hold."""
        layout, family = self.layout, self.model.family
        is_copied = (
            family.copies_shared_expert
            if matrix.is_shared_expert
            else family.copies_mlp and matrix.name.startswith(f"{family.mlp}.")
        )
        is_sequence_parallel = (
            layout.ep and layout.dp > 1 and (layout.pp == 1 or family.copies_in_a_pipeline)
        )
        if matrix.split is Split.NONE or (is_copied and is_sequence_parallel):
            return 1
        return min(layout.tp, matrix.most_shards or layout.tp)

    def expert_shard(self, experts: Experts) -> int:
        """The width of a rank's part of one expert."""
        layout = self.layout
        if layout.ep:
            return experts.width
        padded = max(experts.width, self.model.family.least_expert_shard * layout.tp)
        return (padded if layout.tp > 1 else experts.width) // layout.expert_ranks

    def local_experts(self, experts: Experts) -> int:
        """On the fullest rank."""
        layout = self.layout
        ranks = layout.expert_ranks if layout.ep else 1
        return ceil_div(experts.count + layout.redundant_experts, ranks)

    def expert_alignment(self, experts: Experts) -> tuple[int, int]:
        """What the card's default kernel pads an expert's shard and its hidden size to."""
        if experts.scheme is None:
            return {HOPPER: 32, BLACKWELL: 128}.get(self.generation or 0, 1), 1
        if self.pads_expert_blocks:
            return FP8_BLOCK, FP8_BLOCK
        if experts.scheme.format is Format.MXFP4:
            return (64, 1) if self.generation == HOPPER else (128, 256)
        is_trtllm = experts.scheme.format is Format.NVFP4 and self.generation == BLACKWELL
        return (64 if is_trtllm else 1), 1


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
