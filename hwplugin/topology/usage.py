"""What a deployment asks of its backend, in plain values.

The planner fills this record from a model's config and the flags, and the engine from vLLM's own
config. Each feature's predicate reads nothing else, so the two cannot judge it differently.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from hwplugin import envs
from hwplugin.envs import NO_OVERRIDES

DEFAULT_ALL_TO_ALL = "allgather_reducescatter"
INT8_CACHE = "int8_per_token_head"
DUMMY_WEIGHTS = "dummy"  # the --load-format that reads no checkpoint


class Weights(Enum):
    PLAIN = auto()
    DYNAMIC_W8A8 = auto()
    MODELSLIM = auto()
    INT4 = auto()
    FP8 = auto()
    OTHER = auto()


@dataclass(frozen=True, kw_only=True)
class Drafts:
    method: str
    has_several_modules: bool = False
    has_own_sampling: bool = False  # any option on how drafts are sampled or verified


def has_launch_mode(overrides: Mapping[str, str] = NO_OVERRIDES) -> bool:
    queue_level = envs.TASK_QUEUE_ENABLE.under(overrides).get()
    return queue_level == "2" or envs.ASCEND_LAUNCH_BLOCKING.under(overrides).get() == "1"


def asks_for_graphs(switch: envs.Speedup) -> bool:
    """A launch mode that rules them out wins, unless they were asked for by name."""
    return switch.is_forced or (switch.get() and not has_launch_mode(switch.overrides))


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The defaults are those of a dense bf16 model, served with no flag."""

    is_mla: bool = False
    is_sparse: bool = False
    has_our_indexer: bool = False
    has_uneven_heads: bool = False
    has_alibi: bool = False
    has_images: bool = False  # a vision tower, with inputs that a prompt may hold
    has_two_way_images: bool = False
    has_experts: bool = False
    is_hybrid: bool = False
    has_delta_net: bool = False
    is_encoder_decoder: bool = False
    is_pooling: bool = False
    weights: Weights = Weights.PLAIN
    overflows_float16: bool = False
    is_float32: bool = False
    half_type: str | None = None  # float16 or bfloat16, where the user named it

    has_quantised_cache: bool = False
    has_int8_cache: bool = False
    block_size: int | None = None  # None leaves it to the backend
    max_model_len: int = 0
    max_num_seqs: int = 0
    drafts: Drafts | None = None
    has_graphs: bool = False
    has_lora: bool = False
    replays_states: bool = False
    has_sleep_mode: bool = False
    offloads_weights: bool = False
    transfers_cache: bool = False
    transfers_blocks: bool = False  # with our connector, in our block format
    has_watermarks: bool = False
    has_float64_noise: bool = False
    has_sharded_sampling: bool = False
    names_attention_backend: bool = False

    pp: int = 1
    dp: int = 1
    dcp: int = 1
    pcp: int = 1
    dcp_comm_backend: str | None = None
    has_eplb: bool = False
    eplb_communicator: str | None = None
    all2all_backend: str = DEFAULT_ALL_TO_ALL
    has_elastic_ep: bool = False
    has_micro_batches: bool = False

    mla_kernels: str = field(default_factory=envs.MLA_BACKEND.get)
    dcp_merge: str = field(default_factory=envs.DCP_MERGE.get)
    has_launch_mode: bool = field(default_factory=has_launch_mode)
