"""How vLLM's processes find each other, on every backend."""

from functools import partial

from hwplugin import envs
from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import DATA, OPAQUE, Patch, Phase

_store_patch = partial(
    Patch,
    replacement="hwplugin.common.ranks.rendezvous:bound_store",
    backends=frozenset(Backend),
    signature=OPAQUE,
    removable_when="torch's store listens on the address that it is given.",
)

STORE_PATCHES = (
    _store_patch(
        name="rendezvous-store",
        target="torch.distributed.rendezvous:TCPStore",
        phase=Phase.PLATFORM,
        reason="With --nnodes, the store would listen on every interface.",
    ),
    _store_patch(
        name="data-parallel-store",
        target="vllm.distributed.utils:TCPStore",
        phase=Phase.PLATFORM,
        reason="With -dp, the stores would listen on every interface.",
    ),
)
RAY_STORE = _store_patch(
    name="ray-store",
    target="vllm.v1.executor.ray_executor_v2:TCPStore",
    phase=Phase.RAY,
    reason="On Ray, the store would listen on every interface.",
)

# vLLM sends a Ray worker the driver's other variables once it has chosen its platform.
EARLY_VARIABLES = frozenset(
    {"VLLM_USE_BREAKABLE_CUDAGRAPH", envs.BACKEND.name}
    | {variable.name for variable in envs.own_variables() if variable.same_on_all_ranks}
)
# vLLM knows only CUDA's and ROCm's, and would give the head's values to the other nodes.
NODE_VARIABLES = ("HCCL_IF_IP", envs.ASCEND_RT_VISIBLE_DEVICES.name)
RAY_SETTINGS = Patch(
    name="ray-settings",
    target="vllm.v1.executor.ray_env_utils:_RAY_WORKER_PRE_IMPORT_ENV_VARS",
    replacement=f"{__name__}:EARLY_VARIABLES",
    phase=Phase.PLATFORM,
    backends=frozenset(Backend),
    signature=DATA,
    reason="A Ray worker must know the backend, or that it is off, before it imports vLLM.",
    removable_when="a plugin can add to that list.",
)


def prepare_ray_worker() -> None:
    """Ray's set-up hook. Rank 0 opens its store before vLLM loads any plugin there."""
    RAY_STORE.apply()
