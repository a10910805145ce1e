"""Which MLA attention backend a card gets."""

from collections.abc import Callable

from vllm.config import get_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from hwplugin import envs
from hwplugin.backends.cuda.worker import CudaWorker
from hwplugin.common.selection import announce, objections, require
from hwplugin.patch.platform import TORCH_MLA, TRITON_MLA

# Ampere, Ada and workstation Blackwell. vLLM has hand-tuned kernels for the data-centre
# Hopper and Blackwell cards.
TUNED_MAJOR_CAPABILITIES = (8, 12)


def choose_mla_backend(
    layer: AttentionSelectorConfig,
    capability: DeviceCapability,
    selected: AttentionBackendEnum | None,
    ask_vllm: Callable[[AttentionBackendEnum | None], str],
) -> str:
    """`selected` is the value of --attention-backend."""
    setting = envs.MLA_BACKEND.get()
    asked_for = f"HWPLUGIN_MLA_BACKEND={setting}"
    if selected is not None:
        # vllm is also what a failed start-up check leaves, which no flag may overrule.
        if setting != "vllm" or selected.name != TRITON_MLA.name:
            return announce(ask_vllm(selected), "--attention-backend names it")
    elif setting in ("triton", "torch"):
        attention = TRITON_MLA if setting == "triton" else TORCH_MLA
        return require(attention, layer, asked_for, "Unset HWPLUGIN_MLA_BACKEND.")

    stock = ask_vllm(None)
    card = f"sm{capability.to_int()}"
    if setting == "vllm":
        return announce(stock, asked_for)
    if capability.major not in TUNED_MAJOR_CAPABILITIES or not _is_stock_triton(stock):
        return announce(stock, f"it is vLLM's choice on {card}")
    if found := objections(TRITON_MLA, layer):
        return announce(stock, f"our kernel cannot serve this layer ({found})")
    worker_class = get_current_vllm_config().parallel_config.worker_cls
    if not issubclass(resolve_obj_by_qualname(worker_class), CudaWorker):
        return announce(stock, f"{worker_class} would not check our kernel before using it")
    return announce(TRITON_MLA.path, f"it replaces vLLM's TRITON_MLA on {card}")


def _is_stock_triton(class_path: str) -> bool:
    # A class that another plugin registered under this name has another path.
    return class_path == AttentionBackendEnum.TRITON_MLA.value
