"""The flags that `check` and `plan` share, spelled as `vllm serve` spells them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.topology.judge import Judge
from hwplugin.topology.machines.cluster import Cluster, as_found, usual_fabric, with_usual_islands
from hwplugin.topology.machines.devices import Device, find_device
from hwplugin.topology.machines.fabric import Fabric
from hwplugin.topology.machines.smi import read_fabric
from hwplugin.topology.models.config import ModelFiles, find_model, with_options
from hwplugin.topology.models.reader import read_model
from hwplugin.topology.planner import Wishes
from hwplugin.topology.serving.arguments import refuse_planned_options
from hwplugin.topology.serving.layout import MAX_DEVICES
from hwplugin.topology.serving.options import Options, read_options

MAX_DEVICES_PER_NODE = 1024
_CLUSTER, _LAYOUT, _SERVING = "Cluster", "Layout", "Options of vllm serve"
_SERVE_OPTIONS = (
    "dtype",
    "kv_cache_dtype",
    "max_model_len",
    "gpu_memory_utilization",
    "cpu_offload_gb",
    "max_num_batched_tokens",
    "mm_encoder_tp_mode",
    "speculative_config",
    "eplb_config",
)


def _count(panel: str, *names: str, help: str = "", most: int = MAX_DEVICES) -> Any:
    return typer.Option(*names, min=1, max=most, help=help, rich_help_panel=panel, metavar="N")


def _option(panel: str, help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel)


@dataclass(frozen=True)
class Question:
    model: Annotated[str, typer.Argument(help="A hub id, a model folder or a config.json.")]
    device: Annotated[str, _option(_CLUSTER, "A name from `hwplugin devices`, or a device file.")]
    arguments: Annotated[
        list[str] | None, typer.Argument(help="After --, more arguments for vllm serve.")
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

    def serve_arguments(self) -> list[str]:
        values = {f"--{name.replace('_', '-')}": getattr(self, name) for name in _SERVE_OPTIONS}
        words = [word for pair in values.items() if pair[1] is not None for word in pair]
        return words + ["--language-model-only"] * self.language_model_only + (self.arguments or [])

    def options(self) -> Options:
        refuse_planned_options(self.arguments or ())
        return read_options(self.serve_arguments())

    def files(self) -> ModelFiles:
        return find_model(self.model, self.options().revision)

    def wishes(self) -> Wishes:
        redundant = self.options().eplb_config
        return Wishes(self.tp, self.pp, self.dp, self.dcp, self.ep, self.eplb, redundant)

    def cluster(self) -> Cluster:
        device = find_device(self.device)
        fabric = self._fabric(device)
        nodes = self.nodes or self.nodes_per_replica or 1
        if nodes * len(fabric.devices) > MAX_DEVICES:
            raise BadInputError(
                f"{nodes} nodes of {len(fabric.devices)} are more than {MAX_DEVICES} devices.",
                "Plan a part of the cluster at a time.",
            )
        return Cluster(as_found(device, fabric), nodes, fabric)

    def judge(self, files: ModelFiles, cluster: Cluster) -> Judge:
        options = self.options()
        model = read_model(with_options(files.read(), options))
        return Judge(model, options, cluster, self.nodes_per_replica, self.replicas)

    def _fabric(self, device: Device) -> Fabric:
        if not self.topology:
            return usual_fabric(device, self.devices_per_node or device.devices_per_node)
        fabric = read_fabric(self.topology)
        record = RECORDS[device.backend]
        if fabric.vendor != record.tool_vendor or record.refuses_chip_called(fabric.chip or ""):
            raise BadInputError(
                f"{self.topology} describes {fabric.chip or fabric.vendor} devices, "
                f"and {device.name} is none.",
                "Name the device that this machine has.",
            )
        if self.devices_per_node not in (None, len(fabric.devices)):
            raise BadInputError(
                f"{self.topology} shows {len(fabric.devices)} devices, "
                f"not {self.devices_per_node}.",
                "Leave out --devices-per-node.",
            )
        return with_usual_islands(fabric, device)


def asks_a_question(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command all of Question's flags, which reach it as its first argument."""
    shared = inspect.signature(Question).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(Question(**{name: values.pop(name) for name in shared}), **values)

    run.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in (*shared.values(), *own)}
    return run
