"""Which MLA attention backend a card gets."""

from collections.abc import Callable

from vllm.config import get_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from hwplugin import envs
from hwplugin.backends.cuda.worker import CudaWorker
from hwplugin.common.attn.selection import announce, has_our_indexer, objections, own_mla, require
from hwplugin.patch.registry import Registration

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
    triton = own_mla(layer, "triton")
    # A failed start-up check leaves one of these settings, which no flag may overrule.
    if selected is not None and (selected.name != triton.name or setting not in ("vllm", "torch")):
        return announce(ask_vllm(selected), "--attention-backend names it")
    if layer.use_sparse and not has_our_indexer(get_current_vllm_config().model_config):
        return announce(ask_vllm(None), "this model's sparse attention is not one that we have")
    if setting in ("triton", "torch"):
        return require(own_mla(layer, setting), layer, asked_for, "Unset HWPLUGIN_MLA_BACKEND.")

    card = f"sm{capability.to_int()}"
    try:
        stock = ask_vllm(None)
    except ValueError:
        if setting == "vllm" or not layer.use_sparse or _objection(triton, layer):
            raise
        return announce(triton.path, f"vLLM has no sparse MLA backend for this layer on {card}")
    if setting == "vllm":
        return announce(stock, asked_for)
    if capability.major not in TUNED_MAJOR_CAPABILITIES or not _is_stock_triton(stock):
        return announce(stock, f"it is vLLM's choice on {card}")
    if found := _objection(triton, layer):
        return announce(stock, found)
    return announce(triton.path, f"it replaces vLLM's TRITON_MLA on {card}")


def _objection(attention: Registration, layer: AttentionSelectorConfig) -> str | None:
    if found := objections(attention, layer):
        return f"our kernel cannot serve this layer ({found})"
    worker_class = get_current_vllm_config().parallel_config.worker_cls
    if not issubclass(resolve_obj_by_qualname(worker_class), CudaWorker):
        return f"{worker_class} would not check our kernel before using it"
    return None


def _is_stock_triton(class_path: str) -> bool:
    # A class that another plugin registered under this name has another path.
    return class_path == AttentionBackendEnum.TRITON_MLA.value
