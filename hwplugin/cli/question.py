"""The flags that `check` and `plan` share, spelled as `vllm serve` spells them."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from hwplugin.api import question as api
from hwplugin.api.pasted import not_saved, with_line
from hwplugin.api.question import MAX_DEVICES_PER_NODE
from hwplugin.cli.pasting import ServeFlagsCommand, read_stdin
from hwplugin.topology.models.wished import FORMATS
from hwplugin.topology.serving.layout import MAX_DEVICES

_CLUSTER = "Cluster"
_LAYOUT = "Layout"
_SERVING = "Options of vllm serve"


def _count(panel: str, *names: str, help: str = "", most: int = MAX_DEVICES) -> Any:
    return typer.Option(*names, min=1, max=most, help=help, rich_help_panel=panel, metavar="N")


def _option(panel: str, help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel)


@dataclass(frozen=True)
class Question(api.Question):
    """The same fields, with what the command line needs to know about each."""

    model: Annotated[
        str,
        typer.Argument(
            help="A hub id, a model folder or a config.json. It may be left out "
            "before `-- vllm serve MODEL ...`, with --config, or with such a line on stdin."
        ),
    ]
    device: Annotated[str, _option(_CLUSTER, "A name from `hwplugin devices`, or a device file.")]
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Any flags of vllm serve, or after -- a whole line.")
    ] = None
    nodes: Annotated[int | None, _count(_CLUSTER)] = None
    devices_per_node: Annotated[
        int | None,
        _count(_CLUSTER, help="By default, the device's usual number.", most=MAX_DEVICES_PER_NODE),
    ] = None
    topology: Annotated[
        Path | None, _option(_CLUSTER, "A node's output of nvidia-smi topo -m or npu-smi.")
    ] = None
    nodes_per_replica: Annotated[
        int | None, _count(_CLUSTER, help="Without -pp, each is one pipeline stage.")
    ] = None
    replicas: Annotated[int | None, _count(_CLUSTER, help="By default, as many as fit.")] = None
    tp: Annotated[int | None, _count(_LAYOUT, "--tensor-parallel-size", "-tp")] = None
    pp: Annotated[int | None, _count(_LAYOUT, "--pipeline-parallel-size", "-pp")] = None
    dp: Annotated[int | None, _count(_LAYOUT, "--data-parallel-size", "-dp")] = None
    dcp: Annotated[int | None, _count(_LAYOUT, "--decode-context-parallel-size", "-dcp")] = None
    ep: Annotated[
        bool | None,
        _option(_LAYOUT, "", "--enable-expert-parallel/--no-enable-expert-parallel", "-ep"),
    ] = None
    eplb: Annotated[bool, _option(_LAYOUT, "", "--enable-eplb")] = False
    eplb_config: Annotated[
        str | None, _option(_LAYOUT, 'As JSON, such as {"num_redundant_experts": 16}.')
    ] = None
    dtype: Annotated[str | None, _option(_SERVING, "")] = None
    kv_cache_dtype: Annotated[str | None, _option(_SERVING, "")] = None
    max_model_len: Annotated[
        str | None, _option(_SERVING, "One request of this length must fit.")
    ] = None
    gpu_memory_utilization: Annotated[str | None, _option(_SERVING, "")] = None
    cpu_offload_gb: Annotated[str | None, _option(_SERVING, "For each device.")] = None
    max_num_batched_tokens: Annotated[str | None, _option(_SERVING, "")] = None
    mm_encoder_tp_mode: Annotated[str | None, _option(_SERVING, "weights or data.")] = None
    speculative_config: Annotated[
        str | None, _option(_SERVING, "As JSON. The method mtp adds the model's MTP layers.")
    ] = None
    language_model_only: Annotated[
        bool, _option(_SERVING, "Leave out the vision tower.", "--language-model-only")
    ] = False
    _: KW_ONLY  # so that each command's own parameters keep their places
    weights: Annotated[
        str | None,
        typer.Option(help=f"Suppose that the checkpoint is in one of {', '.join(FORMATS)}."),
    ] = None


def asks_a_question(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command all of Question's flags, which reach it as its first argument."""
    shared = dict(inspect.signature(Question).parameters)
    del shared["line"]
    own = list(inspect.signature(command).parameters.values())[1:]
    # A command that compares devices has its own --device.
    has_own_device = any(one.name == "device" for one in own)
    if has_own_device:
        del shared["device"]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        given = {name: values.pop(name) for name in shared}
        if has_own_device:
            given["device"] = ""
        question = with_line(Question(**given), read_stdin, seeks_cluster=has_own_device)
        command(question, **values)
        if values.get("output"):
            for sentence in not_saved(question):
                print(f"warning: {sentence}", file=sys.stderr)

    parameters = sorted([*shared.values(), *own], key=lambda parameter: parameter.kind)
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in (*shared.values(), *own)}
    run.command_class = ServeFlagsCommand  # type: ignore[attr-defined]
    return run
