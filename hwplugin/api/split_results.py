"""How a split compares with plain replicas. Each attribute is named as its key in the JSON."""

from dataclasses import dataclass

from hwplugin.api.results import Caution, LayoutResult, LoadResult, html_paragraphs, html_table

_HEADERS = ("", "nodes", "cost/hour", "most requests/s", "TTFT ms", "TPOT ms", "tok/s")


@dataclass(frozen=True, kw_only=True)
class RoleResult(LayoutResult):
    device: str
    nodes: int
    host_buffer_gib: float  # on its fullest node

    def __str__(self) -> str:
        return f"{self.replicas} x {self.name} on {self.device}"


@dataclass(frozen=True, kw_only=True)
class TransferResult:
    """Of one prompt's cache."""

    bytes: int
    link_ms: float
    host_copies_ms: float


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Of a whole deployment."""

    name: str
    nodes: int
    cost_per_hour: float | None
    most_requests_per_s: float
    load: LoadResult | None  # on all its replicas together

    def cells(self) -> list[str]:
        cost = "" if self.cost_per_hour is None else f"{self.cost_per_hour:,.2f}"
        speeds = self.load.cells() if self.load else ["", "", ""]
        return [str(self.nodes), cost, f"{self.most_requests_per_s:,.2f}", *speeds]


@dataclass(frozen=True, kw_only=True)
class SplitResult:
    """Where no split works, `problems` says why, and the split's own parts are None."""

    chosen: bool = False  # so `output` is a plan with roles
    is_better: bool = False
    apart: Totals | None = None
    plain: Totals | None = None
    prefill: RoleResult | None = None
    decode: RoleResult | None = None
    shares_nodes: bool = False
    transfer: TransferResult | None = None
    problems: tuple[Caution, ...] = ()
    warnings: tuple[Caution, ...] = ()
    notes: tuple[str, ...] = ()

    def table(self) -> list[list[str]]:
        """With its headers, and without the columns that are empty."""
        named = (("split", self.apart), ("plain", self.plain))
        rows = [[f"{kind}: {one.name}", *one.cells()] for kind, one in named if one]
        columns = (column for column in zip(_HEADERS, *rows, strict=True) if any(column[1:]))
        return [list(row) for row in zip(*columns, strict=True)]

    def _repr_html_(self) -> str:
        headers, *rows = self.table() or [[]]
        cautions = (one.message for one in (*self.problems, *self.warnings))
        return html_table(headers, rows) + html_paragraphs([*cautions, *self.notes])
