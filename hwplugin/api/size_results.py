"""What `size` and `models` return. Each attribute is named as its key in the commands' JSON."""

from dataclasses import dataclass
from typing import ClassVar

from hwplugin.api.results import JsonObject, LayoutResult, html_paragraphs, html_table, plain
from hwplugin.api.split_results import SplitResult

SIZE_HEADERS = (
    *("device", "nodes", "layout", "replicas", "cost/hour"),
    *("TTFT ms", "TPOT ms", "tok/s replica"),
)
MODEL_HEADERS = ("model", "precision", "layout", "replicas", "context", "tok/s request")


@dataclass(frozen=True, kw_only=True)
class SizeOption(LayoutResult):
    always_given: ClassVar[tuple[str, ...]] = ("cost_per_hour",)

    device: str
    nodes: int
    devices: int  # of those nodes, which are paid for whole
    cost_per_hour: float | None

    def cells(self) -> list[str]:
        assert self.load
        return [
            self.device,
            str(self.nodes),
            self.name + " !" * bool(self.warnings),
            str(self.replicas),
            "" if self.cost_per_hour is None else f"{self.cost_per_hour:,.2f}",
            *self.load.cells(),
        ]


@dataclass(frozen=True)
class MissedTarget:
    target: str  # request_rate, ttft_ms or tpot_ms
    wanted: float
    reached: float


@dataclass(frozen=True)
class Miss:
    """Why a device has no option."""

    device: str
    message: str
    targets: tuple[MissedTarget, ...] = ()  # none where no layout works
    nearest: SizeOption | None = None


@dataclass(frozen=True, kw_only=True)
class SizeResult:
    options: tuple[SizeOption, ...]  # the cheapest first
    misses: tuple[Miss, ...]
    notes: tuple[str, ...]
    frontier: tuple[SizeOption, ...] = ()  # what `--plot` draws, and empty without it
    split: SplitResult | None = None  # where it was weighed

    def to_dict(self) -> JsonObject:
        """What `--json` prints."""
        return {key: plain(value) for key, value in vars(self).items()}

    def _repr_html_(self) -> str:
        misses = (f"{miss.device}: {miss.message}" for miss in self.misses)
        table = html_table(SIZE_HEADERS, (option.cells() for option in self.options))
        split = self.split._repr_html_() if self.split else ""
        return table + html_paragraphs([*misses, *self.notes]) + split


@dataclass(frozen=True, kw_only=True)
class ModelFit(LayoutResult):
    """The best layout of one model at one precision."""

    model: str
    hub_id: str
    precision: str
    is_published: bool  # the hub id's own precision

    def cells(self) -> list[str]:
        assert self.estimated_tokens_per_s
        return [
            self.model,
            self.precision + " *" * (not self.is_published),
            self.name,
            str(self.replicas),
            f"{self.longest_context:,}",
            f"{self.estimated_tokens_per_s.one_request:,.0f}",
        ]


@dataclass(frozen=True)
class Unfit:
    model: str
    hub_id: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ModelsResult:
    models: tuple[ModelFit, ...]
    rejected: tuple[Unfit, ...]  # at every precision
    notes: tuple[str, ...]

    def to_dict(self) -> JsonObject:
        """What `--json` prints."""
        return {key: plain(value) for key, value in vars(self).items()}

    def _repr_html_(self) -> str:
        unfit = (f"{one.model}: {one.reason}" for one in self.rejected)
        table = html_table(MODEL_HEADERS, (fit.cells() for fit in self.models))
        return table + html_paragraphs([*unfit, *self.notes])
