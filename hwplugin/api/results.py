"""What `check` and `plan` return. Each attribute is named as its key in the commands' JSON."""

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from hwplugin.diagnostics.meta_device.verify import Verification
from hwplugin.topology.estimates.load import Latency
from hwplugin.topology.judge import Verdict
from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.serving.layout import Layout

if TYPE_CHECKING:
    from hwplugin.api.split_results import SplitResult

JsonObject = dict[str, object]

_TABLE_HEADERS = (
    "layout",
    "replicas",
    "works",
    "weights, GiB",
    "cache tokens of one engine",
    "longest context",
    "tokens/s for one request",
    "tokens/s of all replicas when full",
    "problems and warnings",
)
_LOAD_HEADERS = ("TTFT, ms", "TPOT, ms", "tokens/s of one replica")


def gib(size: float) -> float:
    return round(size / GIB, 3)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    tp: int
    pp: int
    dp: int
    dcp: int
    ep: bool

    @classmethod
    def of(cls, layout: Layout) -> "Sizes":
        return Sizes(tp=layout.tp, pp=layout.pp, dp=layout.dp, dcp=layout.dcp, ep=layout.ep)

    @property
    def name(self) -> str:
        """Such as TP8+DCP2."""
        return str(Layout(self.tp, self.pp, self.dp, self.dcp, self.ep))


@dataclass(frozen=True)
class Caution:
    rule: str
    message: str


@dataclass(frozen=True)
class Obstacle(Caution):
    nearest: tuple[Sizes, ...]  # layouts that work


@dataclass(frozen=True)
class Speed:
    """Output tokens a second, under the usual load and not the user's."""

    one_request: float
    cluster: int
    replica: int = 0


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """Means, for one replica."""

    input_len: int
    output_len: int
    max_concurrency: int | None
    request_rate: float | None  # None also where all requests are sent at once
    ttft_ms: float
    tpot_ms: float
    output_tokens_per_s: float
    running_requests: float
    keeps_up: bool

    @classmethod
    def of(cls, latency: Latency) -> Self:
        load = latency.load
        return cls(
            input_len=load.input_len,
            output_len=load.output_len,
            max_concurrency=load.max_concurrency,
            request_rate=None if load.request_rate == math.inf else load.request_rate,
            ttft_ms=round(latency.ttft_seconds * 1000, 1),
            tpot_ms=round(latency.tpot_seconds * 1000, 2),
            output_tokens_per_s=round(latency.output_tokens_per_s, 2),
            running_requests=round(latency.running, 2),
            keeps_up=latency.keeps_up,
        )

    def cells(self) -> list[str]:
        ttft = f"{self.ttft_ms:,.0f}" if self.keeps_up else "growing"
        return [ttft, f"{self.tpot_ms:,.1f}", f"{self.output_tokens_per_s:,.0f}"]


@dataclass(frozen=True, kw_only=True)
class LayoutResult(Sizes):
    """The figures of memory are None unless it is `valid`, and the speed unless it `fits`."""

    # The JSON has these as null where they are unknown. It leaves out any other key that is.
    always_given: ClassVar[tuple[str, ...]] = ("fewest_devices",)

    replicas: int
    nodes_per_replica: int
    valid: bool
    fits: bool
    problems: tuple[Obstacle, ...]
    warnings: tuple[Caution, ...]
    weights_gib: float | None = None
    offloaded_gib: float | None = None
    overhead_gib: tuple[float, float] | None = None
    kv_cache_gib: float | None = None
    kv_bytes_per_token: int | None = None
    kv_cache_tokens: int | None = None
    longest_context: int | None = None
    max_model_len: int | None = None
    max_concurrency: float | None = None
    cpu_offload_gb_needed: int | None = None
    estimated_tokens_per_s: Speed | None = None
    load: LoadResult | None = None

    @classmethod
    def of_verdict(cls, verdict: Verdict, nearest: Sequence[Layout] = (), **own: object) -> Self:
        """`own` are the fields of a subclass."""
        others = tuple(map(Sizes.of, nearest))
        values = asdict(Sizes.of(verdict.layout)) | {
            "replicas": verdict.placement.replicas,
            "nodes_per_replica": verdict.placement.nodes_per_replica,
            "valid": verdict.is_valid,
            "fits": verdict.works,
            "problems": tuple(Obstacle(one.rule, one.message, others) for one in verdict.problems),
            "warnings": tuple(Caution(one.rule, one.message) for one in verdict.warnings),
        }
        if memory := verdict.memory:
            values |= {
                "weights_gib": gib(memory.weights),
                "offloaded_gib": gib(memory.offloaded),
                "overhead_gib": tuple(map(gib, memory.overhead_range)),
                "kv_cache_gib": gib(memory.cache),
                "kv_bytes_per_token": memory.token_bytes,
                "kv_cache_tokens": memory.tokens,
                "longest_context": memory.longest_context,
                "max_model_len": memory.context,
                "max_concurrency": round(memory.requests, 2),
                "cpu_offload_gb_needed": verdict.offload_gb,
            }
        if speed := verdict.speed:
            replica = speed.cluster / verdict.placement.replicas
            rounded = Speed(round(speed.one_request, 1), round(speed.cluster), round(replica))
            values["estimated_tokens_per_s"] = rounded
        if verdict.latency:
            values["load"] = LoadResult.of(verdict.latency)
        return cls(**values | own)  # type: ignore[arg-type]  # the keys are the fields

    def to_dict(self) -> JsonObject:
        """What `--json` prints."""
        given = self.always_given + ("cpu_offload_gb_needed",) * self.valid
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {key: plain(value) for key, value in values if value is not None or key in given}

    def _repr_html_(self) -> str:
        return _table([self])


@dataclass(frozen=True, kw_only=True)
class CheckResult(LayoutResult):
    fewest_devices: int | None
    notes: tuple[str, ...]
    verify: Verification | None = None

    def _repr_html_(self) -> str:
        return _table([self]) + html_paragraphs(self.notes)


@dataclass(frozen=True, kw_only=True)
class PlanResult:
    objective: str
    layouts: tuple[LayoutResult, ...]  # those that work, best first
    rejected: tuple[LayoutResult, ...]
    fewest_devices: int | None
    notes: tuple[str, ...]
    split: "SplitResult | None" = None  # where it was weighed

    def to_dict(self) -> JsonObject:
        """What `--json` prints."""
        return {field.name: plain(getattr(self, field.name)) for field in fields(self)}

    def _repr_html_(self) -> str:
        """Where nothing works, the table says why."""
        counts = (
            f"{len(self.layouts)} layout(s) work, ranked by estimated {self.objective}, "
            f"and {len(self.rejected)} were rejected."
        )
        table = _table(self.layouts or self.rejected) + html_paragraphs([counts, *self.notes])
        return table + (self.split._repr_html_() if self.split else "")


def plain(value: object) -> object:
    if isinstance(value, LayoutResult):
        return value.to_dict()
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    if is_dataclass(value):
        return {key: plain(item) for key, item in vars(value).items()}
    return value


def _table(results: Sequence[LayoutResult]) -> str:
    has_load = any(result.load for result in results)
    rows = (_cells(result) + (result.load.cells() if result.load else []) for result in results)
    return html_table(_TABLE_HEADERS + _LOAD_HEADERS * has_load, rows)


def html_table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [_row("th", headers), *(_row("td", cells) for cells in rows)]
    return f"<table>{''.join(lines)}</table>"


def _cells(result: LayoutResult) -> list[str]:
    speed = result.estimated_tokens_per_s
    figures = (
        result.weights_gib and round(result.weights_gib, 1),
        result.kv_cache_tokens,
        result.longest_context,
        speed and speed.one_request,
        speed and speed.cluster,
    )
    return [
        result.name,
        str(result.replicas),
        "yes" if result.fits else "no",
        *("" if figure is None else f"{figure:,}" for figure in figures),
        " ".join(one.message for one in (*result.problems, *result.warnings)),
    ]


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def html_paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)
