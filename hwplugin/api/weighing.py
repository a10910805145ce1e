"""Weighs prefill and decode apart against plain replicas, for `plan` and for `size`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hwplugin.api.question import Question
from hwplugin.api.results import Caution, LoadResult, gib
from hwplugin.api.roles import Roles, When
from hwplugin.api.saving import first_port, save_split
from hwplugin.api.split_results import RoleResult, SplitResult, Totals, TransferResult
from hwplugin.topology.case import Problem
from hwplugin.topology.estimates import caveats
from hwplugin.topology.estimates.cost import usual_load
from hwplugin.topology.estimates.load import MOST_CLIENTS, MOST_TOKENS, Load
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.models.config import ModelFiles
from hwplugin.topology.planner import Objective
from hwplugin.topology.serving.roles import Role
from hwplugin.topology.sizing import Demand
from hwplugin.topology.split_search import Plain, RoleWishes, SplitSearch, best_of, is_better
from hwplugin.topology.splits import AnySide, Split

UNMEASURED = (
    "No measurement backs the split's speeds: they come from the plain replicas' constants and "
    "the links' datasheets."
)

Prices = Mapping[str, float]  # of one device for an hour, by its name


@dataclass(frozen=True)
class Weighing:
    roles: Roles
    question: Question  # of which the roles' own were made
    split: Split | None
    plain: Plain | None
    is_better: bool
    problems: Sequence[Problem]
    lengths: Load
    load: Load | None  # on all replicas together
    prices: Prices

    @property
    def is_chosen(self) -> bool:
        when = self.roles.when
        return bool(self.split) and (when is When.ALWAYS or (when is When.AUTO and self.is_better))

    @property
    def replaces_plain(self) -> bool:
        """Where a split is required and none works, nothing is saved."""
        return self.is_chosen or self.roles.when is When.ALWAYS

    def save(self, files: ModelFiles, port: int, output: Path) -> None:
        if self.split and self.is_chosen:
            questions = self.roles.questions(self.question)
            save_split(files, self.split, questions, first_port(self.question, port), output)

    def result(self) -> SplitResult:
        split, plain = self.split, self.plain
        rival = None
        if plain:
            name = f"{plain.verdict.placement.replicas} x {plain.verdict.layout} on {plain.device}"
            rival = self._totals(name, plain)
        if not split:
            return SplitResult(plain=rival, problems=_cautions(self.problems))
        prefill, decode = map(_role_result, split.sides)
        transfer = split.service.transfer
        of_roles = (
            replace(one, message=f"As {role}: {one.message}")
            for role, side in zip(Role, split.sides, strict=True)
            for one in side.verdict.warnings
        )
        return SplitResult(
            chosen=self.is_chosen,
            is_better=self.is_better,
            apart=self._totals(f"{prefill}, then {decode}", split),
            plain=rival,
            prefill=prefill,
            decode=decode,
            shares_nodes=split.shares_nodes,
            transfer=TransferResult(
                bytes=transfer.size,
                link_ms=round(transfer.link_seconds * 1000, 1),
                host_copies_ms=round(transfer.copy_seconds * 1000, 1),
            ),
            warnings=_cautions([*split.warnings, *of_roles]),
            notes=self._notes(split),
        )

    def _totals(self, name: str, rival: Split | Plain) -> Totals:
        is_unpriced, amount = cost(rival, self.prices)
        return Totals(
            name=name,
            nodes=rival.nodes,
            cost_per_hour=None if is_unpriced else round(amount, 2),
            most_requests_per_s=round(rival.most_requests_per_s, 3),
            load=LoadResult.of(rival.latency(self.load)) if self.load else None,
        )

    def _notes(self, split: Split) -> tuple[str, ...]:
        lengths = f"{self.lengths.input_len:,} tokens in and {self.lengths.output_len:,} out"
        notes = [f"The load on all replicas together is {self.load or f'requests of {lengths}'}."]
        if split.prefill.has_buffer and not self.roles.node_ram_gib:
            is_known = all(side.case.hardware.memory.is_shared for side in split.sides)
            notes += [] if is_known else ["--node-ram-gib checks that the host buffers fit."]
        notes.append(UNMEASURED)
        if self.is_chosen:  # the notes on plain replicas then stand for nothing that is saved
            for side in split.sides:
                notes += side.judge.notes(side.case.layout)
                notes += caveats.left_out(side.case, counts_transfer=True)
        return tuple(dict.fromkeys(notes))


def weigh_on_nodes(
    question: Question,
    files: ModelFiles,
    roles: Roles,
    judge: Judge,
    ranked: Sequence[Verdict],
    objective: Objective,
) -> Weighing:
    """Both get the load of all the best plain layout's replicas, which `judge` has for one."""
    asked = judge.options.max_model_len or 0
    own = judge.load or usual_load(asked if asked > 0 else judge.model.context)
    lengths = Load(own.input_len, own.output_len)
    load = judge.load and _times(own, ranked[0].placement.replicas if ranked else 1)
    # Latency is that of one request alone, unless there is a load.
    judged = load or (lengths if objective is Objective.LATENCY else None)
    search = _search(question, files, roles, judge, lengths)
    split = search.best(judge.cluster.nodes, judged, objective)
    plain = best_of([Plain.of(judge, one, lengths) for one in ranked], judged, objective)
    wins = bool(split and (not plain or is_better(split, plain, judged, objective)))
    return Weighing(roles, question, split, plain, wins, search.problems, lengths, load, {})


def weigh_for_demand(
    asked: Sequence[tuple[Question, Judge]],
    files: ModelFiles,
    roles: Roles,
    plain: Plain | None,
    demand: Demand,
    prices: Prices,
) -> Weighing:
    """With a question for each --device. A split is better only if it is cheaper."""
    lengths = Load(demand.input_len, demand.output_len)
    load = demand.on_each_of(1)
    found = []
    for question, judge in asked:
        search = _search(question, files, roles, judge, lengths)
        split = search.cheapest(demand, judge.cluster.nodes, lambda one: cost(one, prices)[1])
        wins = bool(split and (not plain or cost(split, prices) < cost(plain, prices)))
        problems = search.problems
        found.append(Weighing(roles, question, split, plain, wins, problems, lengths, load, prices))
    return min(found, key=lambda one: (not one.split, one.split and cost(one.split, prices)))


def cost(rival: Split | Plain, prices: Prices) -> tuple[bool, float]:
    """Whether a price is lacking, and then the number of devices in place of the cost."""
    devices = rival.devices_paid_for()
    if devices.keys() - prices.keys():
        return True, sum(devices.values())
    return False, sum(count * prices[name] for name, count in devices.items())


def _search(
    question: Question, files: ModelFiles, roles: Roles, plain: Judge, lengths: Load
) -> SplitSearch:
    total = plain.cluster.nodes
    asked = []
    for role, own in zip(Role, roles.questions(question), strict=True):
        nodes = roles.nodes(role, total)
        judge = own.judge(files, replace(own, nodes=nodes or total).cluster())
        is_calibrated = judge.cluster.device == plain.cluster.device
        judge = replace(
            judge,
            load=plain.load and lengths,
            calibrated=plain.calibrated if is_calibrated else None,
            estimates_speed=False,
        )
        asked.append(RoleWishes(judge, own.wishes(), nodes, roles.replicas(role)))
    prefill, decode = asked
    return SplitSearch(prefill, decode, lengths, roles.node_ram_gib)


def _times(load: Load, replicas: int) -> Load:
    rate, clients = load.request_rate, load.max_concurrency or (0 if load.request_rate else 1)
    return replace(
        load,
        max_concurrency=min(clients * replicas, MOST_CLIENTS) or None,
        request_rate=rate and max(rate, min(rate * replicas, MOST_TOKENS)),
        prompts=load.prompts * replicas,
    )


def _role_result(side: AnySide) -> RoleResult:
    return RoleResult.of_verdict(
        side.verdict,
        device=side.device.name,
        nodes=side.placement.nodes,
        host_buffer_gib=gib(side.buffer_bytes),
    )


def _cautions(problems: Sequence[Problem]) -> tuple[Caution, ...]:
    return tuple(Caution(one.rule, one.message) for one in problems)
