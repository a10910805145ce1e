"""A model as the planner sees it: the shapes of its weights and caches, layer by layer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from hwplugin.topology.models.families import Family
from hwplugin.topology.models.quantisation import Format, Scheme
from hwplugin.topology.usage import Weights

SCALE_BYTES = 4  # beside each FP8 key of an indexer


class Split(Enum):
    """How TP divides a matrix."""

    NONE = auto()
    COLUMN = auto()  # by outputs
    FUSED = auto()  # by outputs, as one of several in a fused layer
    ROW = auto()  # by inputs


@dataclass(frozen=True)
class Matrix:
    name: str  # within its layer, as checkpoints have it
    outputs: int
    inputs: int
    split: Split = Split.NONE
    most_shards: int = 0  # further ranks hold copies; 0 for no limit
    is_quantisable: bool = True
    is_shared_expert: bool = False
    scheme: Scheme | None = None


@dataclass(frozen=True)
class Experts:
    name: str
    count: int
    active: int  # for one token
    width: int
    hidden: int
    is_gated: bool = True
    scheme: Scheme | None = None


class CacheKind(Enum):
    KEYS_AND_VALUES = auto()
    LATENT = auto()  # MLA's, which TP does not divide
    INDEX = auto()  # the keys of sparse MLA's indexer
    PACKED = auto()  # of a format that no option changes; its width is in bytes
    STATE = auto()  # of a linear or Mamba layer, one for a request; its width is in bytes


@dataclass(frozen=True)
class Cache:
    kind: CacheKind
    width: int  # of one head
    heads: int = 1
    window: int = 0  # the tokens that it keeps, if not all
    tokens_per_entry: int = 1
    entries_read: int = 0  # by one query, if not all


@dataclass(frozen=True)
class Count:
    """A number that TP must divide."""

    rule: str
    what: str
    count: int
    may_be_copied: bool = False  # TP may be a multiple of it instead


@dataclass(frozen=True)
class Layer:
    """A decoder layer, or one half of it. Halves add up to the whole."""

    matrices: tuple[Matrix, ...] = ()
    caches: tuple[Cache, ...] = ()
    counts: tuple[Count, ...] = ()
    experts: Experts | None = None

    @property
    def is_linear(self) -> bool:
        return any(cache.kind is CacheKind.STATE for cache in self.caches)

    def __add__(self, other: "Layer") -> "Layer":
        return Layer(
            self.matrices + other.matrices,
            self.caches + other.caches,
            self.counts + other.counts,
            self.experts or other.experts,
        )


@dataclass(frozen=True)
class Tower:
    """A vision encoder with its projector."""

    parameters: int
    heads: int
    width: int  # of its MLP
    hidden: int = 0


@dataclass(frozen=True)
class Stage:
    """What one pipeline stage holds."""

    layers: tuple[tuple[int, int], ...]  # each an index into Model.kinds, and how many of it
    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class Model:
    architecture: str
    family: Family
    hidden: int
    heads: int
    vocab: int
    context: int
    dtype: str
    ties_embeddings: bool
    head_scheme: Scheme | None
    embedding_width: int  # with any table of per-layer inputs
    kinds: tuple[Layer, ...]  # the distinct layers
    layers: tuple[int, ...]  # each an index into `kinds`
    draft_layers: tuple[int, ...]  # MTP's, likewise
    tower: Tower | None
    quantisation: str  # the method's name, or empty
    has_fp8_cache: bool
    is_mla: bool
    is_sparse: bool
    has_chunked_attention: bool
    doubts: tuple[str, ...]  # why the figures are only estimates
    is_pooling: bool = False  # unless --runner says otherwise
    is_encoder_decoder: bool = False
    drafts_share_an_index: bool = False  # so vLLM runs only the first MTP module
    objection: str = ""  # why no backend can load its weights
    weights: Weights = Weights.PLAIN
    has_uneven_heads: bool = False  # values of another size than keys
    has_two_way_images: bool = False
    checkpoint_method: str = ""  # vLLM's name for it. Empty too where floats are quantised at load
    overflows_float16: bool = False
    has_alibi: bool = False
    has_vision: bool = False  # also where the planner cannot size the tower

    @cached_property
    def formats(self) -> frozenset[Format]:
        parts = (part for kind in self.kinds for part in (*kind.matrices, kind.experts))
        return frozenset(part.scheme.format for part in parts if part and part.scheme)

    @cached_property
    def widest_row(self) -> int:
        """The most inputs of a matrix that TP divides by its inputs, which is mostly an MLP's."""
        matrices = (matrix for kind in self.kinds for matrix in kind.matrices)
        return max((one.inputs for one in matrices if one.split is Split.ROW), default=0)

    @property
    def experts(self) -> Experts | None:
        return next((kind.experts for kind in self.kinds if kind.experts), None)

    @property
    def caches(self) -> list[Cache]:
        return [cache for kind in self.kinds for cache in kind.caches]

    @property
    def is_hybrid(self) -> bool:
        return any(kind.is_linear for kind in self.kinds)

    def stages(self, pp: int, has_drafts: bool, partition: Sequence[int] = ()) -> list[Stage]:
        """The distinct stages. `partition` may give the layers of each.

        Without it, spare layers go to the stages before the last, from the back.
        """
        size, spare = divmod(len(self.layers), pp)
        stages, start = [], 0
        for rank in range(pp):
            is_last = rank == pp - 1
            usual = size + (pp - 1 - spare <= rank and not is_last)
            end = start + (partition[rank] if partition else usual)
            held = self.layers[start:end] + self.draft_layers * (is_last and has_drafts)
            stages.append(Stage(tuple(sorted(Counter(held).items())), rank == 0, is_last))
            start = end
        return list(dict.fromkeys(stages))
