"""How `size` is answered: the cheapest deployments of several kinds of device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hwplugin.api.answers import notes, require_the_real_checkpoint
from hwplugin.api.question import Question
from hwplugin.api.roles import NO_ROLES, Roles
from hwplugin.api.saving import save_best
from hwplugin.api.size_results import Miss, MissedTarget, SizeOption, SizeResult
from hwplugin.api.traffic import Traffic
from hwplugin.api.weighing import weigh_for_demand
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import DEFAULT_PORT
from hwplugin.topology import planner
from hwplugin.topology.estimates.load import Load, require_amount
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.machines.devices import find_device
from hwplugin.topology.models.config import ModelFiles
from hwplugin.topology.serving.roles import Role
from hwplugin.topology.sizing import MOST_USE, Demand, Deployment, Outcome, Sizer, Target
from hwplugin.topology.split_search import Plain

DEFAULT_MOST_NODES = 128
MOST_DEVICE_KINDS = 32


@dataclass(frozen=True)
class _Found:
    judge: Judge
    deployment: Deployment
    price: float | None  # of one device for an hour

    @property
    def devices(self) -> int:
        return self.deployment.nodes * self.judge.cluster.devices_per_node

    def plain(self, demand: Demand) -> Plain:
        return Plain.of(self.judge, self.deployment.verdict, demand.on_each_of(1))

    def option(self) -> SizeOption:
        return SizeOption.of_verdict(
            self.deployment.verdict,
            device=self.judge.cluster.device.name,
            nodes=self.deployment.nodes,
            devices=self.devices,
            cost_per_hour=None if self.price is None else round(self.devices * self.price, 2),
        )


def size_deployments(
    question: Question,
    devices: Sequence[str | Path],
    demand: Demand,
    prices: Mapping[str, float],
    output: Path | None = None,
    port: int = DEFAULT_PORT,
    wants_frontier: bool = False,
    calibrate: str | Path | None = None,
    roles: Roles = NO_ROLES,
) -> SizeResult:
    """`question.nodes` is the most that may be used. The cheapest is saved to `output`."""
    _refuse_what_cannot_be_sized(question, devices, roles)
    if output:
        require_the_real_checkpoint(question, "--output")
    by_name = {find_device(str(device)).name: device for device in devices}
    if calibrate is not None and len(by_name) > 1:
        raise BadInputError("The run of --calibrate is of one kind of device.", "Name only that.")
    traffic = Traffic(calibrate=calibrate)
    of_roles = filter(None, (roles.prefill_device, roles.decode_device))
    prices = _checked_prices(
        prices, {find_device(str(one)).name: one for one in of_roles} | by_name
    )
    files = question.files()
    found: list[_Found] = []
    misses: list[Miss] = []
    frontier: list[SizeOption] = []
    judges: list[tuple[Question, Judge]] = []
    for name, device in by_name.items():
        asked = replace(question, device=device, nodes=question.nodes or DEFAULT_MOST_NODES)
        judge, surveyed = _survey(asked, files, demand, traffic)
        judges.append((asked, judge))
        sizer = Sizer(judge, (one for one in surveyed if one.works), demand)
        price = prices.get(name)
        sized = [_Found(judge, one, price) for one in sizer.cheapest()]
        if wants_frontier:
            frontier += [_Found(judge, one, price).option() for one in sizer.frontier()]
        if not sized:
            misses.append(Miss(name, _why_nothing_works(judge, surveyed)))
        elif sized[0].deployment.misses:
            misses.append(_miss(sized[0]))
        else:
            found += sized
    found.sort(key=_cost)
    weighing = None
    if roles.are_weighed(judges[0][0], has_load=True):
        plain = found[0].plain(demand) if found else None
        weighing = weigh_for_demand(judges, files, roles, plain, demand, prices)
    if output and weighing and weighing.replaces_plain:
        weighing.save(files, port, output)
    elif output and found:
        best = found[0]
        verdict = best.deployment.verdict
        save_best(files, best.judge, verdict, question, port, output)
    options = tuple(one.option() for one in found)
    return SizeResult(
        options=options,
        misses=tuple(misses),
        notes=_notes(found),
        frontier=tuple(frontier),
        split=weighing.result() if weighing else None,
    )


def _refuse_what_cannot_be_sized(
    question: Question, devices: Sequence[str | Path], roles: Roles
) -> None:
    if not 1 <= len(devices) <= MOST_DEVICE_KINDS:
        raise BadInputError(
            f"{len(devices)} devices are named.", f"Name from 1 to {MOST_DEVICE_KINDS}."
        )
    if question.replicas:
        raise BadInputError("`size` finds the number of replicas itself.", "Leave out --replicas.")
    if roles.prefill_nodes or roles.decode_nodes or any(map(roles.replicas, Role)):
        raise BadInputError(
            "`size` finds each role's nodes and replicas itself.",
            "Leave them out, or give them to `hwplugin plan`.",
        )


def _checked_prices(
    prices: Mapping[str, float], devices: Mapping[str, str | Path]
) -> dict[str, float]:
    """A price may name its device as `--device` did, or as the output does."""
    spellings = {str(given).strip().lower(): name for name, given in devices.items()}
    spellings |= {name.lower(): name for name in devices}
    checked = {}
    for given, price in prices.items():
        require_amount(f"The price of {given}", price)
        name = spellings.get(str(given).strip().lower())
        if name is None:
            raise BadInputError(
                f"There is a price for {given!r}, which is not one of the devices.",
                f"Give prices for {', '.join(devices)}.",
            )
        checked[name] = price
    return checked


def _survey(
    question: Question, files: ModelFiles, demand: Demand, traffic: Traffic
) -> tuple[Judge, list[Verdict]]:
    judge = traffic.applied_to(question.judge(files, question.cluster()), question.wishes())
    # The load is there to reject the layouts that cannot hold one request of it.
    judge = replace(judge, load=Load(demand.input_len, demand.output_len), estimates_speed=False)
    return judge, planner.survey(judge, question.wishes())


def _cost(found: _Found) -> tuple[bool, float]:
    """Devices with no price come last, by their number."""
    return found.price is None, found.devices * (found.price or 1)


def _why_nothing_works(judge: Judge, surveyed: Sequence[Verdict]) -> str:
    message = f"No layout works on {judge.cluster.nodes} node(s)."
    if not surveyed:
        return message
    nearest = planner.least_wrong(surveyed)
    return f"{message} With {nearest.layout}: {nearest.problems[0].message}"


def _miss(found: _Found) -> Miss:
    deployment = found.deployment
    misses = deployment.misses
    # Where the rate is missed, the latencies are those of a replica that is too full.
    misses = [one for one in misses if one.target is Target.RATE] or misses
    message = (
        f"The nearest is {deployment.verdict.layout} on {deployment.nodes} node(s), "
        f"which {' and '.join(map(_in_words, misses))}."
    )
    targets = tuple(
        MissedTarget(one.target.value, one.wanted, round(one.reached, 2)) for one in misses
    )
    return Miss(found.judge.cluster.device.name, message, targets, found.option())


def _in_words(outcome: Outcome) -> str:
    if outcome.target is Target.RATE:
        return (
            f"carries {outcome.reached:.4g} requests a second, "
            f"{1 - 1 / outcome.strain:.0%} under --request-rate {outcome.wanted:g}"
        )
    what = "to the first token (TTFT)" if outcome.target is Target.TTFT else "a token (TPOT)"
    flag = outcome.target.replace("_", "-")
    return (
        f"takes {outcome.reached:,.1f} ms {what}, "
        f"{outcome.strain - 1:.0%} over --{flag} {outcome.wanted:g}"
    )


def _notes(found: Sequence[_Found]) -> tuple[str, ...]:
    """For the best option of each device. Those that hold for all of them stand once."""
    best = {one.judge.cluster.device.name: one for one in reversed(found)}
    by_device = {
        name: notes(one.judge, one.deployment.verdict) for name, one in reversed(best.items())
    }
    lines = [f"A replica is given at most {MOST_USE:.0%} of the rate that it could serve."]
    if unpriced := [name for name, one in best.items() if one.price is None]:
        lines.append(f"With no --price, {' and '.join(unpriced)} rank by the number of devices.")
    for name, own in by_device.items():
        for note in own:
            is_common = all(note in others for others in by_device.values())
            lines.append(note if is_common else f"{name}: {note}")
    return tuple(dict.fromkeys(lines)) if found else ()
