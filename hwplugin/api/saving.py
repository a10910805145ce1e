"""Turns the best verdicts into a saved plan."""

from collections.abc import Sequence
from pathlib import Path

from hwplugin.api.question import Question
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import DEFAULT_PORT, Plan, make_plan, make_split_plan, save_plan
from hwplugin.topology import planner
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.models.config import CONFIG_FILE, SERVED_FILES, ModelFiles
from hwplugin.topology.splits import Split


def save_best(
    files: ModelFiles, judge: Judge, best: Verdict, question: Question, port: int, output: Path
) -> None:
    _require_saveable(files, output)
    save_plan(_plan(files, judge, best, question, first_port(question, port)), output)


def save_split(
    files: ModelFiles, split: Split, questions: Sequence[Question], port: int, output: Path
) -> None:
    """On shared nodes, decode's ports follow prefill's."""
    _require_saveable(files, output)
    plans = []
    for side, question in zip(split.sides, questions, strict=True):
        plans.append(_plan(files, side.judge, side.verdict, question, question.line.port or port))
        if split.shares_nodes:
            port = plans[-1].api_ports().stop
    prefill, decode = plans
    save_plan(make_split_plan(prefill, decode, split.shares_nodes), output)


def first_port(question: Question, port: int) -> int:
    return (question.line.port or port) if port == DEFAULT_PORT else port


def _require_saveable(files: ModelFiles, output: Path) -> None:
    if files.config_path.name not in SERVED_FILES:
        raise BadInputError(
            f"vllm serve reads a folder's {CONFIG_FILE}, not {files.config_path.name}.",
            "Name the model's folder or its hub id.",
        )
    if output.exists() and output.samefile(files.config_path):
        raise BadInputError(f"--output names the model's own {CONFIG_FILE}.", "Name a new file.")


def _plan(files: ModelFiles, judge: Judge, best: Verdict, question: Question, port: int) -> Plan:
    arguments = question.serve_arguments()
    if judge.options.max_model_len is None:
        arguments = [*planner.context_arguments(judge, best), *arguments]
    device = judge.cluster.device
    return make_plan(files.name, device.name, device.backend, best.placement, arguments, port)
