"""How one `vllm serve` deployment splits a model over its devices."""

import json
from dataclasses import dataclass

MAX_DEVICES = 100_000


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    dcp: int = 1
    ep: bool = False
    eplb: bool = False
    redundant_experts: int = 0

    @property
    def engine_devices(self) -> int:
        """The ranks that share one scheduler and one pool of cache."""
        return self.tp * self.pp

    @property
    def devices(self) -> int:
        return self.engine_devices * self.dp

    @property
    def expert_ranks(self) -> int:
        """The ranks that share a layer's experts: whole ones under EP, slices otherwise."""
        return self.tp * self.dp

    def objection(self) -> str | None:
        """Why it serves no model at all. The planner's rules say what a given one needs."""
        if self.tp % self.dcp:
            remainder = f"{self.tp} % {self.dcp} = {self.tp % self.dcp}"
            return f"DCP {self.dcp} does not divide TP {self.tp} ({remainder})."
        if self.eplb and not (self.ep and self.expert_ranks > 1):
            return "EPLB needs expert parallelism over more than one rank."
        return None

    def flags(self) -> list[str]:
        sizes = {
            "--tensor-parallel-size": self.tp,
            "--pipeline-parallel-size": self.pp,
            "--data-parallel-size": self.dp,
            "--decode-context-parallel-size": self.dcp,
        }
        flags = [word for flag, size in sizes.items() if size > 1 for word in (flag, str(size))]
        flags += ["--enable-expert-parallel"] * self.ep + ["--enable-eplb"] * self.eplb
        if self.redundant_experts:
            redundant = {"num_redundant_experts": self.redundant_experts}
            flags += ["--eplb-config", json.dumps(redundant)]
        return flags

    def __str__(self) -> str:
        sizes = {"PP": self.pp, "DP": self.dp, "DCP": self.dcp}
        parts = [f"TP{self.tp}", *(f"{name}{size}" for name, size in sizes.items() if size > 1)]
        return "+".join(parts + ["EP"] * self.ep + ["EPLB"] * self.eplb)
