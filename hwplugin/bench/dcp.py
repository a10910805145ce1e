"""Times each DCP merge beside vLLM's own, on the ranks of one machine."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from hwplugin import envs
from hwplugin.errors import BadInputError
from hwplugin.harness.ranks import RankPool

STOCK = "vllm"
STOCK_A2A = "vllm a2a"
# The inputs of one timed run are all held at once.
MAX_RUN_ELEMENTS = 2**28
_RANK = "hwplugin.bench.dcp_rank"


@dataclass(frozen=True)
class Workload:
    ranks: int
    tokens: Sequence[int]
    heads: int
    dim: int
    dtype: str
    rounds: int
    calls: int

    def __post_init__(self) -> None:
        if self.heads % self.ranks:
            raise BadInputError(
                f"{self.heads} heads do not divide among {self.ranks} ranks.", "Change --heads."
            )
        # The reference keeps every rank's input in float64.
        copies = max(self.calls, 4 * self.ranks)
        if (elements := copies * max(self.tokens) * self.heads * self.dim) > MAX_RUN_ELEMENTS:
            raise BadInputError(
                f"A run would hold {elements:,} values, and the limit is {MAX_RUN_ELEMENTS:,}.",
                "Lower --tokens or --calls.",
            )


def compare_merges(workload: Workload) -> dict[str, Any]:
    if not envs.GLOO_SOCKET_IFNAME.get():
        envs.GLOO_SOCKET_IFNAME.set("lo")
    with RankPool(workload.ranks, "hwplugin.harness.dcp_group:join") as pool:
        reports = pool.run(f"{_RANK}:measure", workload)
    first = reports[0]
    return {
        "backend": first["backend"],
        "device": first["device"],
        **asdict(workload),
        "results": [
            row
            for tokens in first["seconds"]
            for row in summarise(tokens, [report["seconds"][tokens] for report in reports])
        ],
        "skipped": first["skipped"],
    }


def summarise(tokens: int, ranks: Sequence[Mapping[str, Sequence[float]]]) -> list[dict[str, Any]]:
    """A round takes as long as its slowest rank, and is compared with vLLM's in the same round."""
    slowest = {
        name: [max(times) for times in zip(*(rank[name] for rank in ranks), strict=True)]
        for name in ranks[0]
    }
    rows = []
    for name, seconds in slowest.items():
        ratios = [stock / own for stock, own in zip(slowest[STOCK], seconds, strict=True)]
        rows.append(
            {
                "tokens": tokens,
                "merge": name,
                "microseconds": statistics.median(seconds) * 1e6,
                "speedup": statistics.median(ratios),
                "speedup_range": [min(ratios), max(ratios)],
            }
        )
    return rows
