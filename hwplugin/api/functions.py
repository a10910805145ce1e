"""The planner's commands as functions. They import neither torch nor vLLM, and print nothing."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from hwplugin.api.answers import judge_layout, rank_layouts
from hwplugin.api.fitting import fit_models
from hwplugin.api.pasted import with_line
from hwplugin.api.question import Question, as_path
from hwplugin.api.results import CheckResult, PlanResult
from hwplugin.api.roles import Roles
from hwplugin.api.size_results import ModelsResult, SizeResult
from hwplugin.api.sizing import size_deployments
from hwplugin.api.traffic import Traffic
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import DEFAULT_PORT
from hwplugin.topology.planner import Objective
from hwplugin.topology.sizing import Demand


def check(
    model: str | Path,
    device: str | Path,
    *,
    verify: bool = False,
    trust_remote_code: bool = False,
    **options: object,
) -> CheckResult:
    """Judge one layout, as `hwplugin check` does.

    Args:
        model: a hub id, a model folder or a config.json.
        device: a name from `hwplugin devices`, or a device file.
        verify: also have vLLM build the model without weights, in another process.
        trust_remote_code: let that build run the model's own code.
        options: the command's other flags, such as `tp=8`, `ep=True`, `nodes=2` or
            `max_model_len=32768`. `arguments` is a list of further words for `vllm serve`.
            `input_len`, `output_len`, `max_concurrency` and `request_rate` are a load on one
            replica, and `calibrate` is the path of a result of `vllm bench serve`.

    A layout that does not work is a result. Bad input raises `hwplugin.errors.BadInputError`.
    """
    traffic = _take_traffic(options)
    question = _question(model, device, options)
    return judge_layout(question, verify, trust_remote_code, traffic).result()


def plan(
    model: str | Path,
    device: str | Path,
    *,
    objective: str = Objective.THROUGHPUT,
    output: str | Path | None = None,
    port: int = DEFAULT_PORT,
    **options: object,
) -> PlanResult:
    """Rank the layouts that work, as `hwplugin plan` does.

    Args:
        model: a hub id, a model folder or a config.json.
        device: a name from `hwplugin devices`, or a device file.
        objective: throughput, latency or capacity.
        output: where to save the best layout, for `hwplugin launch`.
        port: of the first replica's API on a node, in the saved plan.
        options: as for `check`, and those that put prefill and decode apart: `split` (always,
            auto or never), `node_ram_gib`, and `prefill_` or `decode_` before `device`, `nodes`,
            `devices_per_node`, `replicas` and `args`.
    """
    roles = _take_roles(options)
    traffic = _take_traffic(options)
    question = _question(model, device, options)
    path = as_path("output", output)
    return rank_layouts(question, _objective(objective), path, _port(port), traffic, roles).result()


def size(
    model: str | Path,
    device: str | Path | Sequence[str | Path],
    *,
    request_rate: float,
    input_len: int,
    output_len: int,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    price: Mapping[str, float] | None = None,
    calibrate: str | Path | None = None,
    output: str | Path | None = None,
    port: int = DEFAULT_PORT,
    **options: object,
) -> SizeResult:
    """Find the cheapest deployments that meet targets, as `hwplugin size` does.

    Args:
        model: a hub id, a model folder or a config.json.
        device: one or a list of names from `hwplugin devices`, or of device files.
        request_rate: requests a second, on all replicas together.
        input_len: the tokens in a prompt.
        output_len: the tokens in an answer.
        ttft_ms: the longest mean time to the first token.
        tpot_ms: the longest mean time for each further token.
        price: what one device costs for an hour, by its name.
        calibrate: a result of `vllm bench serve` on the one device that is named.
        output: where to save the cheapest, for `hwplugin launch`.
        port: of the first replica's API on a node, in the saved plan.
        options: as for `plan`, with no load. `nodes` is the most that may be used.
    """
    devices = [device] if isinstance(device, str) or not isinstance(device, Sequence) else device
    if not isinstance(price, Mapping | None):
        raise BadInputError(f"price is {price!r}.", 'Give a dictionary such as {"h200": 3.5}.')
    demand = Demand(request_rate, input_len, output_len, ttft_ms, tpot_ms)
    roles = _take_roles(options)
    question = _question(model, "", options, seeks_cluster=True)
    path = as_path("output", output)
    return size_deployments(
        question, devices, demand, price or {}, path, _port(port), calibrate=calibrate, roles=roles
    )


def models(
    device: str | Path,
    *,
    nodes: int | None = None,
    devices_per_node: int | None = None,
    topology: str | Path | None = None,
    max_model_len: str | int | None = None,
    objective: str = Objective.THROUGHPUT,
) -> ModelsResult:
    """List the well-known models that fit, as `hwplugin models` does. See `plan`'s arguments."""
    question = Question(
        "",
        device,
        nodes=nodes,
        devices_per_node=devices_per_node,
        topology=topology,
        max_model_len=max_model_len,
    )
    return fit_models(question, _objective(objective))


def _objective(name: str) -> Objective:
    if name not in list(Objective):
        raise BadInputError(f"objective is {name!r}.", f"Give {' or '.join(Objective)}.")
    return Objective(name)


def _port(port: int) -> int:
    if type(port) is not int:
        raise BadInputError(f"port is {port!r}.", "Give an int.")
    return port


def _take_traffic(options: dict[str, object]) -> Traffic:
    given = {field.name: options.pop(field.name, None) for field in fields(Traffic)}
    return Traffic(**given)  # type: ignore[arg-type]  # it checks them itself


def _take_roles(options: dict[str, object]) -> Roles:
    given = {field.name: options.pop(field.name, None) for field in fields(Roles)}
    return Roles(**given)  # type: ignore[arg-type]  # it checks them itself


def _question(
    model: str | Path,
    device: str | Path,
    options: Mapping[str, object],
    seeks_cluster: bool = False,
) -> Question:
    known = [field.name for field in fields(Question) if field.name != "line"]
    others = (*fields(Traffic), *fields(Roles))
    taken = [field.name for field in others if field.name not in options]
    for name in sorted(options.keys() - known):
        close = difflib.get_close_matches(name, known + taken, n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise BadInputError(
            f"There is no option {name!r}.",
            f"{hint}A layout is tp, pp, dp, dcp and ep. Give vLLM's other flags as a list in "
            "`arguments`.",
        )
    question = Question(model, device, **options)  # type: ignore[arg-type]  # it checks them
    return with_line(question, seeks_cluster=seeks_cluster)
