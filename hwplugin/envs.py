"""Every environment variable that hwplugin reads or sets. No other module touches the environment.

Values are read when asked for, never at import.
"""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from hwplugin.errors import BadInputError

PREFIX = "HWPLUGIN_"
MASK = "********"
AUTO = "auto"
NO_OVERRIDES: Mapping[str, str] = MappingProxyType({})
_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6
_TRUE_WORDS = ("1", "true", "yes", "on", "y", "t")
_FALSE_WORDS = ("0", "false", "no", "off", "n", "f")

Value = TypeVar("Value", covariant=True)


class ValueType(Protocol[Value]):
    """How a variable's text becomes a value. `parse` raises ValueError for anything else."""

    name: ClassVar[str]

    @property
    def allowed(self) -> str: ...

    def parse(self, text: str) -> Value: ...


@dataclass(frozen=True)
class Choice:
    choices: tuple[str, ...]
    name: ClassVar[str] = "choice"

    @property
    def allowed(self) -> str:
        return ", ".join(self.choices)

    def parse(self, text: str) -> str:
        if text.lower() not in self.choices:
            raise ValueError(text)
        return text.lower()


class Boolean:
    name: ClassVar[str] = "boolean"
    allowed = "1, true, yes, on; 0, false, no, off"

    def parse(self, text: str) -> bool:
        return Choice(_TRUE_WORDS + _FALSE_WORDS).parse(text) in _TRUE_WORDS


@dataclass(frozen=True)
class Integer:
    lowest: int
    highest: int
    name: ClassVar[str] = "integer"

    @property
    def allowed(self) -> str:
        return f"a whole number from {self.lowest} to {self.highest}"

    def parse(self, text: str) -> int:
        number = int(text)
        if not self.lowest <= number <= self.highest:
            raise ValueError(text)
        return number


class Text:
    """For paths, and for vendors' variables, whose owners judge the value."""

    name: ClassVar[str] = "text"
    allowed = "any text"

    def parse(self, text: str) -> str:
        return text


@dataclass(frozen=True)
class EnvVariable(Generic[Value]):
    name: str
    type: ValueType[Value]
    default: Value
    meaning: str
    sensitive: bool = False
    changes_compiled_code: bool = False
    same_on_all_ranks: bool = False
    overrides: Mapping[str, str] = field(
        default_factory=dict, compare=False, repr=False, kw_only=True
    )

    def under(self, overrides: Mapping[str, str]) -> Self:
        """As a process would read it that is started with these settings over this one's."""
        return replace(self, overrides=overrides) if overrides else self

    @property
    def text(self) -> str:
        """What the environment holds, without surrounding spaces. Empty means unset."""
        return self.overrides.get(self.name, os.environ.get(self.name, "")).strip()

    @property
    def is_set(self) -> bool:
        """Even to nothing, which is how a vendor's library may see it."""
        return self.name in self.overrides or self.name in os.environ

    def get(self) -> Value:
        if not self.text:
            return self.default
        try:
            return self.type.parse(self.text)
        except ValueError:
            shown = MASK if self.sensitive else self.text
            raise BadInputError(
                f"{self.name}={shown!r} is not valid.",
                f"Allowed: {self.type.allowed}. Unset it for the default.",
            ) from None

    def set(self, text: str) -> None:
        """Set it for this process and for those that it starts."""
        os.environ[self.name] = text


class Speedup(EnvVariable[bool]):
    """The switch of one of Ascend's faster paths. Unset, it follows HWPLUGIN_ASCEND_SPEEDUPS."""

    def get(self) -> bool:
        return super().get() and (bool(self.text) or ASCEND_SPEEDUPS.under(self.overrides).get())

    @property
    def is_forced(self) -> bool:
        """Turned on by name, so that a failed start-up check does not turn it off."""
        return bool(self.text) and self.get()


def _speedup(name: str, meaning: str, default: bool = True) -> Speedup:
    return Speedup(name, Boolean(), default, meaning, same_on_all_ranks=True)


def _text(
    name: str, meaning: str, sensitive: bool = False, same_on_all_ranks: bool = False
) -> EnvVariable[str]:
    return EnvVariable(name, Text(), "", meaning, sensitive, same_on_all_ranks=same_on_all_ranks)


BACKEND = EnvVariable(
    "HWPLUGIN_BACKEND",
    Choice((AUTO, "cuda", "ascend", "host", "off")),
    default=AUTO,
    meaning="The backend to serve with. auto tries CUDA, then Ascend, then host. "
    "off leaves vLLM as it is.",
    changes_compiled_code=True,
)
MLA_BACKEND = EnvVariable(
    "HWPLUGIN_MLA_BACKEND",
    Choice((AUTO, "triton", "torch", "vllm")),
    default=AUTO,
    meaning="The MLA decode kernel: triton is ours (interpreted on host), torch is plain torch, "
    "vllm is vLLM's own choice (CUDA only).",
    changes_compiled_code=True,
    same_on_all_ranks=True,
)
DCP_MERGE = EnvVariable(
    "HWPLUGIN_DCP_MERGE",
    Choice((AUTO, "a2a", "ag_rs", "peer", "vllm")),
    default=AUTO,
    meaning="How ranks merge MLA outputs under -dcp: a2a in one collective, ag_rs in two, "
    "peer through each other's memory, vllm as vLLM does.",
    changes_compiled_code=True,
    same_on_all_ranks=True,
)
RANK_TIMEOUT = EnvVariable(
    "HWPLUGIN_RANK_TIMEOUT",
    Integer(5, 3600),
    default=30,
    meaning="Seconds that a rank waits for a silent one: in the start-up comparison, "
    "in the peer merge, and before it takes a node that does not answer for lost.",
)
RANK_WATCH = EnvVariable(
    "HWPLUGIN_RANK_WATCH",
    Boolean(),
    default=True,
    meaning="Stop every node's ranks when one rank of a deployment over several nodes is lost.",
    same_on_all_ranks=True,
)
CACHE_DIR = _text(
    "HWPLUGIN_CACHE_DIR",
    "Where tuned tilings, and libraries that are built on first use, are kept. "
    "By default, hwplugin in XDG_CACHE_HOME.",
)
MLA_CHECK = EnvVariable(
    "HWPLUGIN_MLA_CHECK",
    Boolean(),
    default=True,
    meaning="Compare our MLA kernel with its reference on the device before weights load.",
)
TUNED_TILINGS = EnvVariable(
    "HWPLUGIN_TUNED_TILINGS",
    Boolean(),
    default=True,
    meaning="Use the tilings that hwplugin tune chose for this card, if there are any.",
)
HOST_THREADS = EnvVariable(
    "HWPLUGIN_HOST_THREADS",
    Integer(0, 1024),
    default=0,
    meaning="Compute threads for each host worker. "
    "0 shares the physical cores among this machine's workers.",
)
HOST_PACK_WEIGHTS = EnvVariable(
    "HWPLUGIN_HOST_PACK_WEIGHTS",
    Boolean(),
    default=True,
    meaning="Keep host's linear weights in oneDNN's layout, which is faster. "
    "Turn it off to read, save or reload the weights of a running engine.",
)
HOST_C_DECODE = EnvVariable(
    "HWPLUGIN_HOST_C_DECODE",
    Boolean(),
    default=True,
    meaning="Build host's decode attention with gcc at start-up, if there is a gcc. "
    "Otherwise it runs in torch, which is slower.",
)
ASCEND_SPEEDUPS = EnvVariable(
    "HWPLUGIN_ASCEND_SPEEDUPS",
    Boolean(),
    default=True,
    meaning="0 turns off each of Ascend's faster paths whose own variable is unset. A path whose "
    "own variable is 1 stays on, even if its start-up check finds other results.",
)
ASCEND_GRAPHS = _speedup("HWPLUGIN_ASCEND_GRAPHS", "Replay decode steps from ACL graphs on Ascend.")
ASCEND_DISPATCH = _speedup(
    "HWPLUGIN_ASCEND_DISPATCH",
    "With -dp and -ep on Ascend, send each token only to its experts' ranks. On an A2 with under "
    "16 ranks, or over 24 experts on a rank, it is off unless set to 1.",
)
ASCEND_ROPE_CACHE = _speedup(
    "HWPLUGIN_ASCEND_ROPE_CACHE", "Norm, rotate and cache MLA's keys in one operator on Ascend."
)
ASCEND_MLA_PROLOG = _speedup(
    "HWPLUGIN_ASCEND_MLA_PROLOG", "Run all that precedes MLA's attention in one operator on Ascend."
)
ASCEND_FUSED_INT8 = _speedup(
    "HWPLUGIN_ASCEND_FUSED_INT8",
    "Keep int8 weights in Ascend's tiled layout, and quantise inside other operators.",
)
ASCEND_OTHER_HEADS = _speedup(
    "HWPLUGIN_ASCEND_OTHER_HEADS", "Use Ascend's attention operator for heads of 64 and 256 too."
)
ASCEND_VECTOR_COLLECTIVES = _speedup(
    "HWPLUGIN_ASCEND_VECTOR_COLLECTIVES",
    "Run the tensor-parallel collectives on Ascend's vector cores, unless "
    "HCCL_OP_EXPANSION_MODE is set.",
)
ASCEND_SHARED_STREAM = _speedup(
    "HWPLUGIN_ASCEND_SHARED_STREAM",
    "Inside Ascend's graphs, run shared experts on a second stream.",
    default=False,
)
ASCEND_950 = EnvVariable(
    "HWPLUGIN_ASCEND_950",
    Boolean(),
    default=False,
    meaning="Serve on an Ascend 950, for which Huawei does not document all the operators we use.",
)
ASCEND_BIND_CPUS = EnvVariable(
    "HWPLUGIN_ASCEND_BIND_CPUS",
    Boolean(),
    default=True,
    meaning="Keep each Ascend worker on the CPUs of its NPU's NUMA node.",
)
ASCEND_HOME_PATH = _text("ASCEND_HOME_PATH", "Where CANN is installed. Its set_env.sh sets this.")
ASCEND_RT_VISIBLE_DEVICES = _text(
    "ASCEND_RT_VISIBLE_DEVICES",
    "The NPUs to use: ascending ids with commas between them, and no spaces.",
)
ASCEND_LAUNCH_BLOCKING = _text(
    "ASCEND_LAUNCH_BLOCKING",
    "With the value 1, torch_npu waits for each operator, which rules out graphs.",
)
TASK_QUEUE_ENABLE = _text(
    "TASK_QUEUE_ENABLE", "torch_npu's level of asynchronous launching. Level 2 rules out graphs."
)
HCCL_BUFFSIZE = EnvVariable(
    "HCCL_BUFFSIZE",
    Integer(1, 65536),
    default=0,
    meaning="HCCL's buffer in MiB, which limits the steps whose tokens are dispatched to their "
    "experts. Where it is unset, an Ascend worker works it out.",
    same_on_all_ranks=True,
)
HCCL_OP_EXPANSION_MODE = _text(
    "HCCL_OP_EXPANSION_MODE", "Where HCCL prepares collectives. If it is set, every group obeys it."
)
PYTORCH_NPU_ALLOC_CONF = _text(
    "PYTORCH_NPU_ALLOC_CONF",
    "The settings of torch_npu's allocator. hwplugin adds expandable_segments:True, unless they "
    "name that, max_split_size_mb or garbage_collection_threshold.",
)
PYTORCH_ALLOC_CONF = _text(
    "PYTORCH_ALLOC_CONF",
    "If it is set, hwplugin leaves PYTORCH_NPU_ALLOC_CONF alone: torch_npu refuses the pair.",
)
VLLM_WORKER_MULTIPROC_METHOD = _text(
    "VLLM_WORKER_MULTIPROC_METHOD",
    "How vLLM starts processes. Set to spawn where the caller has already opened an NPU.",
)
LD_LIBRARY_PATH = _text(
    "LD_LIBRARY_PATH",
    "Where libraries are looked for. check --verify puts a stand-in for the NVIDIA driver "
    "first, in its own subprocess.",
)
XDG_CACHE_HOME = _text("XDG_CACHE_HOME", "The user's cache folder. By default, ~/.cache.")
OMP_NUM_THREADS = _text(
    "OMP_NUM_THREADS",
    "Caps each host worker's threads while HWPLUGIN_HOST_THREADS is 0. Where it is unset, "
    "hwplugin launch shares the cores among replicas with it.",
)
ONEDNN_PRIMITIVE_CACHE_CAPACITY = _text(
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
    "How many kernels oneDNN keeps. Where it is unset, a host worker sets it to 128.",
)
LRU_CACHE_CAPACITY = _text(
    "LRU_CACHE_CAPACITY",
    "How many of oneDNN's kernels torch keeps. Where it is unset, a host worker sets it to 128.",
)
GLOO_SOCKET_IFNAME = _text(
    "GLOO_SOCKET_IFNAME",
    "The network interface of gloo's collectives. Where it is unset, "
    "hwplugin launch sets it to this node's, and hwplugin bench dcp to lo.",
)
NCCL_SOCKET_IFNAME = _text("NCCL_SOCKET_IFNAME", "The network interface of NCCL's collectives.")
HCCL_SOCKET_IFNAME = _text("HCCL_SOCKET_IFNAME", "The network interface of HCCL's collectives.")
TP_SOCKET_IFNAME = _text(
    "TP_SOCKET_IFNAME",
    "The network interface of torch's TensorPipe. Where it is unset, hwplugin launch sets it to "
    "this node's on Ascend.",
)
HCCL_IF_IP = _text(
    "HCCL_IF_IP",
    "This node's address for HCCL. Where it is unset, hwplugin launch sets it as VLLM_HOST_IP.",
)
CUDA_DEVICE_ORDER = _text(
    "CUDA_DEVICE_ORDER",
    "How CUDA numbers the GPUs. Where it is unset, hwplugin launch sets it to PCI_BUS_ID, which "
    "is nvidia-smi's order.",
)
VLLM_HOST_IP = _text(
    "VLLM_HOST_IP",
    "This node's address. Where it is unset, hwplugin launch takes the one that leads to the head.",
)
VLLM_NIXL_SIDE_CHANNEL_HOST = _text(
    "VLLM_NIXL_SIDE_CHANNEL_HOST",
    "The address at which a decode engine reaches this one. KV transfer uses its interface.",
)
UCX_NET_DEVICES = _text(
    "UCX_NET_DEVICES",
    "The devices that carry a KV transfer. Where it is unset, hwplugin's connector sets it to the "
    "side channel's interface and the node's RDMA ports.",
)
UCX_TLS = _text(
    "UCX_TLS",
    "The transports of a KV transfer. Where it is unset, hwplugin's connector sets it to ^sm, "
    "which is all but shared memory.",
)
CUDA_VISIBLE_DEVICES = _text(
    "CUDA_VISIBLE_DEVICES",
    "The GPUs to use. hwplugin launch shares them out among a node's replicas.",
)
CUDA_HOME = _text("CUDA_HOME", "The CUDA toolkit with which vLLM builds kernels. doctor checks it.")
RAY_JOB_CONFIG_JSON_ENV_VAR = _text(
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "Set by ray job submit. Read to see whether the job has a worker set-up hook.",
    sensitive=True,
)
VLLM_PP_LAYER_PARTITION = _text(
    "VLLM_PP_LAYER_PARTITION",
    "The layers of each pipeline stage. The planner follows it, and the ranks check that they "
    "agree on it.",
    same_on_all_ranks=True,
)
VLLM_ALLOW_LONG_MAX_MODEL_LEN = _text(
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "With the value 1 or true, vLLM and the planner take a --max-model-len beyond the model's.",
)
VLLM_MLA_DISABLE = _text(
    "VLLM_MLA_DISABLE",
    "With the value 1, vLLM caches whole keys and values for an MLA model, and the planner "
    "counts those.",
)
VLLM_USE_DIRECT_DCP_A2A = _text(
    "VLLM_USE_DIRECT_DCP_A2A",
    "Whether vLLM builds its DCP merge in symmetric memory. Where it is unset, CUDA workers set "
    "it to 0 on cards without peer access, and on sm12x.",
)
TRITON_INTERPRET = _text(
    "TRITON_INTERPRET",
    "Makes Triton interpret kernels. Set to 1 on host when HWPLUGIN_MLA_BACKEND is triton.",
)
TRITON_OVERRIDE_ARCH = _text(
    "TRITON_OVERRIDE_ARCH",
    "Makes Triton build an older card's kernels. hwplugin tune sets it in its own subprocesses.",
)
PYTHONPATH = _text(
    "PYTHONPATH", "Where Python finds packages. hwplugin tune adds its own for its subprocesses."
)
VLLM_PLUGINS = _text(
    "VLLM_PLUGINS", "The only plugins that vLLM loads, with commas between them. Ours is hwplugin."
)
VLLM_TARGET_DEVICE = _text(
    "VLLM_TARGET_DEVICE",
    "With the value cpu, vLLM takes its own CPU platform and loads no platform plugin.",
)
VLLM_NO_USAGE_STATS = _text(
    "VLLM_NO_USAGE_STATS", "Stops vLLM's usage reports. hwplugin selftest sets it for its engine."
)
HF_TOKEN = _text(
    "HF_TOKEN",
    "The Hugging Face token that model downloads use, those of hwplugin bench included.",
    sensitive=True,
)
VLLM_API_KEY = _text(
    "VLLM_API_KEY",
    "The key that clients must send. hwplugin's router demands it on every route.",
    sensitive=True,
)
OPENAI_API_KEY = _text(
    "OPENAI_API_KEY",
    "The key that the router sends to prefill and decode replicas. hwplugin sets it to "
    "VLLM_API_KEY there.",
    sensitive=True,
)
NO_PROXY = _text("NO_PROXY", "Hosts to reach without a proxy. hwplugin names all, for its router.")
VLLM_USE_RUST_FRONTEND = EnvVariable(
    "VLLM_USE_RUST_FRONTEND",
    Boolean(),
    default=False,
    meaning="vLLM's other API server. hwplugin launch cannot drain it, and leaves that to vLLM.",
)
VLLM_NIXL_SIDE_CHANNEL_PORT = _text(
    "VLLM_NIXL_SIDE_CHANNEL_PORT",
    "The port on which an engine greets its peers. hwplugin launch sets it from the plan.",
)
GATE_FILE = _text(
    "_HWPLUGIN_GATE_FILE",
    "Where an API server reads whether it takes new requests. hwplugin launch sets it.",
)
REFUSAL_FILE = _text(
    "_HWPLUGIN_REFUSAL_FILE",
    "Where an engine or a worker leaves a refusal for the front end to print. "
    "hwplugin sets it for each vllm command.",
)

env_variables: Mapping[str, EnvVariable[Any]] = MappingProxyType(
    {value.name: value for value in list(globals().values()) if isinstance(value, EnvVariable)}
)


def own_variables() -> list[EnvVariable[Any]]:
    return [variable for name, variable in env_variables.items() if name.startswith(PREFIX)]


def speedups() -> list[Speedup]:
    return [variable for variable in env_variables.values() if isinstance(variable, Speedup)]


def unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    """These settings, with the user's own value wherever there is one."""
    return {name: os.environ.get(name, "").strip() or text for name, text in defaults.items()}


def for_child(**settings: str) -> dict[str, str]:
    """The environment of a new process: this one's, with these settings over it."""
    return {**os.environ, **settings}


def secrets() -> list[str]:
    """The values that no report may show, whoever's variables hold them. The longest is first."""
    declared = {name for name, variable in env_variables.items() if variable.sensitive}
    values = [
        text.strip()
        for name, text in os.environ.items()
        if name in declared or _SECRET_NAME.search(name)
    ]
    return sorted((text for text in values if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)


def validate() -> None:
    """Raise for the first bad value, so that none surfaces later in a worker."""
    for variable in env_variables.values():
        variable.get()


def unknown_name_warnings() -> list[str]:
    """A sentence for each HWPLUGIN_* name that is set and has no effect."""
    # The shared prefix would make every name look close to every other.
    known = [variable.name.removeprefix(PREFIX) for variable in own_variables()]
    warnings = []
    for name, text in sorted(os.environ.items()):
        if name in env_variables or not name.upper().startswith(PREFIX) or not text.strip():
            continue
        close = difflib.get_close_matches(name.upper().removeprefix(PREFIX), known, n=1)
        hint = f"Did you mean {PREFIX}{close[0]}?" if close else "`hwplugin env` lists them."
        warnings.append(f"{name} is not an hwplugin setting and is ignored. {hint}")
    return warnings
