"""How a question is answered. The commands print more of an answer than its result holds."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from hwplugin.api.question import Question
from hwplugin.api.results import CheckResult, LayoutResult, PlanResult
from hwplugin.api.roles import NO_ROLES, Roles
from hwplugin.api.saving import save_best
from hwplugin.api.traffic import Traffic
from hwplugin.api.weighing import Weighing, weigh_on_nodes
from hwplugin.diagnostics.meta_device.verify import Verification, verify
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import DEFAULT_PORT
from hwplugin.topology import planner
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.models.config import CONFIG_FILE, ModelFiles
from hwplugin.topology.planner import Objective
from hwplugin.topology.serving.layout import MAX_DEVICES, Layout

NO_TRAFFIC = Traffic()


@dataclass(frozen=True)
class Judgement:
    judge: Judge
    verdict: Verdict
    nearest: list[Layout]  # that work, if this one does not
    smallest: Verdict | None
    verification: Verification | None

    def result(self) -> CheckResult:
        return CheckResult.of_verdict(
            self.verdict,
            self.nearest,
            fewest_devices=self.smallest and self.smallest.layout.devices,
            notes=tuple(notes(self.judge, self.verdict)),
            verify=self.verification,
        )


@dataclass(frozen=True)
class Ranking:
    judge: Judge
    objective: Objective
    ranked: list[Verdict]
    rejected: list[Verdict]
    working: list[Layout]  # to suggest, even where none that was wished for works
    smallest: Verdict | None
    weighing: Weighing | None = None

    def result(self) -> PlanResult:
        return PlanResult(
            objective=self.objective.value,
            layouts=tuple(map(LayoutResult.of_verdict, self.ranked)),
            rejected=tuple(
                LayoutResult.of_verdict(verdict, planner.nearest(verdict.layout, self.working))
                for verdict in self.rejected
            ),
            fewest_devices=self.smallest.layout.devices if self.smallest else None,
            notes=tuple(notes(self.judge, *self.ranked[:1])),
            split=self.weighing.result() if self.weighing else None,
        )


def judge_layout(
    question: Question, ask_vllm: bool, trust_remote_code: bool, traffic: Traffic = NO_TRAFFIC
) -> Judgement:
    if ask_vllm:
        require_the_real_checkpoint(question, "--verify")
    cluster = question.cluster()
    files = question.files()
    judge = traffic.applied_to(question.judge(files, cluster), question.wishes())
    per_node = cluster.devices_per_node
    layout = question.wishes().layout(question.tp or 1, question.nodes_per_replica, per_node)
    if question.nodes is None:
        judge = _with_enough_nodes(judge, layout)
    verdict = judge.judge(layout)
    nearest = []
    if not verdict.works:
        others = (one.layout for one in planner.on_any_number_of_nodes(judge))
        most = question.nodes * per_node if question.nodes else MAX_DEVICES
        nearest = planner.nearest(layout, (one for one in others if one.devices <= most))
    verification = _verify(files, judge, layout, question, trust_remote_code) if ask_vllm else None
    return Judgement(judge, verdict, nearest, planner.smallest(judge, [verdict]), verification)


def rank_layouts(
    question: Question,
    objective: Objective,
    output: Path | None = None,
    port: int = DEFAULT_PORT,
    traffic: Traffic = NO_TRAFFIC,
    roles: Roles = NO_ROLES,
) -> Ranking:
    """The best layout or the chosen split, if there is one, is saved to `output`."""
    question = roles.whole(question)
    if output:
        require_the_real_checkpoint(question, "--output")
    cluster = question.cluster()
    files = question.files()
    judge = traffic.applied_to(question.judge(files, cluster), question.wishes())
    surveyed = planner.survey(judge, question.wishes())
    ranked = planner.rank(surveyed, objective)
    weighing = None
    if roles.are_weighed(question, has_load=bool(judge.load and ranked)):
        weighing = weigh_on_nodes(question, files, roles, judge, ranked, objective)
    if output and weighing and weighing.replaces_plain:
        weighing.save(files, port, output)
    elif output and ranked:
        save_best(files, judge, ranked[0], question, port, output)
    return Ranking(
        judge,
        objective,
        ranked,
        rejected=[verdict for verdict in surveyed if not verdict.works],
        working=[one.layout for one in ranked or planner.on_this_cluster(judge)],
        smallest=planner.smallest(judge, ranked),
        weighing=weighing,
    )


def notes(judge: Judge, verdict: Verdict | None = None) -> list[str]:
    """`verdict` is on the layout that was asked about, or on the best one."""
    estimates = [
        f"{doubt}, so these figures are estimates. `hwplugin check --verify` asks vLLM itself."
        for doubt in (*judge.model.doubts, *judge.options.doubts())
    ]
    on_layout = judge.notes(verdict.layout) if verdict and verdict.works else []
    if verdict and verdict.latency:
        on_layout += judge.speed_notes(verdict)
    return [*estimates, *on_layout, *judge.cluster.fabric.warnings]


def require_the_real_checkpoint(question: Question, flag: str) -> None:
    if question.weights is not None:
        raise BadInputError(
            f"{flag} needs the checkpoint itself, and --weights only supposes one.",
            "Make the checkpoint, and name it with no --weights.",
        )


def _with_enough_nodes(judge: Judge, layout: Layout) -> Judge:
    replicas = judge.replicas or 1
    roomy = replace(judge, cluster=replace(judge.cluster, nodes=MAX_DEVICES), replicas=replicas)
    placement = roomy.place(layout)
    groups = 1 if placement.objection() else -(-replicas // placement.side_by_side)
    nodes = groups * placement.nodes_per_replica
    return replace(judge, cluster=replace(judge.cluster, nodes=nodes))


def _verify(
    files: ModelFiles, judge: Judge, layout: Layout, question: Question, trust_remote_code: bool
) -> Verification:
    with tempfile.TemporaryDirectory() as scratch:
        folder = files.config_path.parent
        if files.config_path.name != CONFIG_FILE:
            folder = Path(scratch)
            (folder / CONFIG_FILE).write_text(json.dumps(files.read()))
        arguments = question.serve_arguments()
        variables = question.line.environment
        return verify(folder, judge.cluster.device, layout, arguments, trust_remote_code, variables)
