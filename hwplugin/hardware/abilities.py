"""What a chip may be able to serve, and the levels of evidence that it does.

`topology/support.py` words each ability, and says which models and flags ask for it.
"""

from enum import Enum, StrEnum, auto


class Level(StrEnum):
    """The evidence for one ability on one chip. docs/support.md explains each."""

    ENGINE = "engine"
    EMULATED = "emulated"
    COMPILED = "compiled"
    STOCK = "stock"
    UNTESTED = "untested"
    REFUSED = "refused"
    ABSENT = "-"


class Ability(Enum):
    DENSE = auto()
    MLA = auto()
    SPARSE_MLA = auto()
    OTHER_SPARSE_MLA = auto()
    UNEVEN_HEADS = auto()
    ALIBI = auto()
    DELTA_NET = auto()
    HYBRID = auto()
    ENCODER_DECODER = auto()
    POOLING = auto()
    IMAGES = auto()
    TWO_WAY_IMAGES = auto()
    MEDIA = auto()
    WIDE_RANGE = auto()
    FLOAT32 = auto()
    BFLOAT16 = auto()
    FLOAT16 = auto()
    W8A8 = auto()
    MODELSLIM = auto()
    INT4 = auto()
    FP8 = auto()
    OTHER_QUANTISATION = auto()
    QUANTISED_MLA_CACHE = auto()
    INT8_SPARSE_CACHE = auto()
    QUANTISED_CACHE = auto()
    SAMPLING = auto()
    DRAFTS = auto()
    EAGLE3 = auto()
    OTHER_DRAFTS = auto()
    LORA = auto()
    LORA_WITH_EXPERTS = auto()
    REPLAYED_STATES = auto()
    SLEEP = auto()
    WEIGHT_OFFLOAD = auto()
    BLOCK_TRANSFER = auto()
    OTHER_BLOCK_TRANSFER = auto()
    KV_TRANSFER = auto()
    WATERMARKS = auto()
    SHARDED_SAMPLING = auto()
    FLOAT64_NOISE = auto()
    GRAPHS = auto()
    GRAPHS_WITH_DRAFTS = auto()
    GRAPHS_WITH_LAUNCH_MODES = auto()
    PARALLEL = auto()
    STAGES_AND_ENGINES = auto()
    NODES = auto()
    DCP = auto()
    DCP_WITHOUT_MLA = auto()
    VLLM_ALL_TO_ALL_MERGE = auto()
    PCP = auto()
    EPLB = auto()
    GPU_EXPERT_TRANSPORTS = auto()
    ELASTIC_EP = auto()
    TRITON_MLA = auto()
    VLLM_ATTENTION = auto()
    OTHER_BLOCK_SIZE = auto()
    MANY_REQUESTS = auto()
    LONG_CONTEXT = auto()
