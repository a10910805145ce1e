"""What `check` and `plan` return. Each attribute is named as its key in the commands' JSON."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Self

from hwplugin.diagnostics.meta_device.verify import Verification
from hwplugin.topology.judge import Verdict
from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.serving.layout import Layout

JsonObject = dict[str, object]

_TABLE_HEADERS = (
    "layout",
    "replicas",
    "works",
    "weights, GiB",
    "cache tokens",
    "longest context",
    "tokens/s for one request",
    "tokens/s in all",
    "problems and warnings",
)
# The JSON has these as null where they are unknown. It leaves out any other key that is.
_ALWAYS_GIVEN = ("fewest_devices",)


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
    one_request: float
    cluster: int


@dataclass(frozen=True, kw_only=True)
class LayoutResult(Sizes):
    """The figures of memory are None unless it is `valid`, and the speed unless it `fits`."""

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
            rounded = Speed(round(speed.one_request, 1), round(speed.cluster))
            values["estimated_tokens_per_s"] = rounded
        return cls(**values | own)  # type: ignore[arg-type]  # the keys are the fields

    def to_dict(self) -> JsonObject:
        """What `--json` prints."""
        given = (*_ALWAYS_GIVEN, "cpu_offload_gb_needed") if self.valid else _ALWAYS_GIVEN
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {key: _plain(value) for key, value in values if value is not None or key in given}

    def _repr_html_(self) -> str:
        return _table([self])


@dataclass(frozen=True, kw_only=True)
class CheckResult(LayoutResult):
    fewest_devices: int | None
    notes: tuple[str, ...]
    verify: Verification | None = None

    def _repr_html_(self) -> str:
        return _table([self]) + _paragraphs(self.notes)


@dataclass(frozen=True, kw_only=True)
class PlanResult:
    objective: str
    layouts: tuple[LayoutResult, ...]  # those that work, best first
    rejected: tuple[LayoutResult, ...]
    fewest_devices: int | None
    notes: tuple[str, ...]

    def to_dict(self) -> JsonObject:
        """What `--json` prints."""
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}

    def _repr_html_(self) -> str:
        """Where nothing works, the table says why."""
        counts = (
            f"{len(self.layouts)} layout(s) work, ranked by estimated {self.objective}, "
            f"and {len(self.rejected)} were rejected."
        )
        return _table(self.layouts or self.rejected) + _paragraphs([counts, *self.notes])


def _plain(value: object) -> object:
    if isinstance(value, LayoutResult):
        return value.to_dict()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Sizes | Caution | Speed | Verification):
        return {key: _plain(item) for key, item in vars(value).items()}
    return value


def _table(results: Iterable[LayoutResult]) -> str:
    rows = [_row("th", _TABLE_HEADERS), *(_row("td", _cells(result)) for result in results)]
    return f"<table>{''.join(rows)}</table>"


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


def _paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)
