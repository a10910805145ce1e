"""Hands each quantised matrix to a model in the form that its layer holds, and keeps count."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol, cast

from torch import Tensor
from torch.nn import Module
from vllm.logger import init_logger

from hwplugin.portable.quantised.integers import Holding
from hwplugin.topology.models.modelslim import layer_of

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import RoutedExperts

logger = init_logger(f"vllm.{__name__}")

NamedTensors = Iterator[tuple[str, Tensor]]
_LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")
_EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")
_QWENS_DRAFT = "mtp."  # whose layers are numbered from 0 again


class Matrix(Protocol):
    def parameters(self, holding: Holding | None) -> NamedTensors: ...


class Translation:
    def __init__(self, model: Module) -> None:
        self._holdings: dict[str, Holding] = {}
        self._elsewhere: dict[str, set[int]] = {}
        for layer in model.modules():
            holdings = getattr(layer, "holdings", {})
            self._holdings |= holdings
            expert_map = getattr(layer, "expert_map", None)
            if holdings and expert_map is not None:
                experts = cast("RoutedExperts", layer).moe_config.num_logical_experts
                remote = _remote_experts(expert_map.tolist(), experts)
                self._elsewhere |= dict.fromkeys(holdings, remote)
        self._layers = {_number(_LAYER_NUMBER, f"{name}.") for name, _ in model.named_parameters()}
        prefixes = (getattr(layer, "prefix", "") for layer in model.modules())
        self._is_qwens_draft = any(prefix.startswith(_QWENS_DRAFT) for prefix in prefixes)
        self._kept = 0
        self._decoded: list[str] = []
        self.unneeded = 0

    def of(self, module: str, read: Callable[[], Matrix]) -> NamedTensors:
        """Nothing, for a matrix of another rank's or the draft's: reading it would take time."""
        layer = layer_of(module)
        holding = self._holdings.get(layer)
        if holding is None and not self._has_the_layer_of(module):
            return
        if _number(_EXPERT_NUMBER, module) in self._elsewhere.get(layer, ()):
            return
        if holding is None:
            self._decoded.append(module)
        else:
            self._kept += 1
        for leaf, parameter in read().parameters(holding):
            yield f"{module}.{leaf}", parameter

    def _has_the_layer_of(self, module: str) -> bool:
        number = _number(_LAYER_NUMBER, f"{module}.")
        is_own_model = module.startswith(_QWENS_DRAFT) == self._is_qwens_draft
        return number is None or (is_own_model and number in self._layers)

    def report(self, checkpoint: str) -> None:
        logger.info(
            "hwplugin read %s checkpoint: %d matrices stay integers, %d were decoded to floats, "
            "and %d tensors were not needed (such as scales for activations or for the cache).",
            *(checkpoint, self._kept, len(self._decoded), self.unneeded),
        )
        # The planner counts on all others staying integers, where any do.
        planned = ("kv_b_proj", "head", "indexer.wk")
        unplanned = sorted({layer_of(x) for x in self._decoded if not x.endswith(planned)})
        if self._kept and unplanned:
            logger.warning(
                "hwplugin decoded %d quantised layer(s) to floats, so they take more memory than "
                "planned. The first is %s.",
                *(len(unplanned), unplanned[0]),
            )


def _remote_experts(expert_map: list[int], experts: int) -> set[int]:
    """EPLB's redundant slots come after the experts' own, and start as copies of the first ones."""
    own = {slot % experts for slot, place in enumerate(expert_map) if place >= 0}
    return set(range(experts)) - own


def _number(pattern: re.Pattern[str], name: str) -> int | None:
    found = pattern.search(name)
    return int(found[1]) if found else None
