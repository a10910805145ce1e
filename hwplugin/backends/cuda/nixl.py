"""Says ahead of time which peers a NIXL handshake will refuse. Its own error shows two hashes."""

from collections.abc import Iterator

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.logger import init_logger

from hwplugin.patch.platform import TORCH_MLA, TORCH_SPARSE_MLA, TRITON_MLA, TRITON_SPARSE_MLA

logger = init_logger(f"vllm.{__name__}")

_OR_VLLMS = "To pair with vLLM's own backend, set HWPLUGIN_MLA_BACKEND=vllm here."
_ONLY_OURS = "A peer with one of vLLM's own sparse backends cannot be paired with it."
# Each backend, the value of HWPLUGIN_MLA_BACKEND that selects it, and what else a user can do.
_REMEDIES = (
    (TRITON_MLA, "triton", _OR_VLLMS),
    (TORCH_MLA, "torch", _OR_VLLMS),
    (TRITON_SPARSE_MLA, "triton", _ONLY_OURS),
    (TORCH_SPARSE_MLA, "torch", _ONLY_OURS),
)


def warn_of_handshake(connector: KVConnectorBase_V1) -> None:
    names = set(_hashed_names(connector))
    for backend, setting, otherwise in _REMEDIES:
        if backend.name in names:
            logger.warning_once(
                "NIXL's handshake hashes the attention backend's name, which is %s here. A peer "
                "with another backend fails with a compatibility hash mismatch. Run every peer "
                "with hwplugin and HWPLUGIN_MLA_BACKEND=%s. %s",
                backend.name,
                setting,
                otherwise,
            )


def _hashed_names(connector: KVConnectorBase_V1) -> Iterator[str]:
    """Asked of the connector, because a hybrid model may go by its first layer's backend alone."""
    # By attribute, since importing NIXL's classes would load that library for other connectors.
    for child in getattr(connector, "sub_connectors", ()):
        yield from _hashed_names(child)
    worker = getattr(connector, "connector_worker", None)
    if worker is not None and hasattr(worker, "_compat_backend_name"):
        yield from worker._compat_backend_name().split(",")
