"""What `check` and `plan` are asked: a model, a cluster, and any wishes for the layout."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.topology.judge import Judge
from hwplugin.topology.machines.cluster import Cluster, as_found, usual_fabric, with_usual_islands
from hwplugin.topology.machines.devices import Device, find_device
from hwplugin.topology.machines.fabric import Fabric
from hwplugin.topology.machines.smi import read_fabric
from hwplugin.topology.models.config import ModelFiles, find_model, with_options
from hwplugin.topology.models.reader import read_model
from hwplugin.topology.models.wished import with_weights
from hwplugin.topology.planner import Wishes
from hwplugin.topology.serving.arguments import refuse_planned_options
from hwplugin.topology.serving.layout import MAX_DEVICES
from hwplugin.topology.serving.options import Options, read_options

MAX_DEVICES_PER_NODE = 1024
_COUNTS = ("nodes", "devices_per_node", "nodes_per_replica", "replicas", "tp", "pp", "dp", "dcp")
_SWITCHES = ("ep", "eplb", "language_model_only")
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


@dataclass(frozen=True)
class Line:
    """What a pasted `vllm serve` line says that no flag of the commands does."""

    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    port: int | None = None
    left_out: tuple[str, ...] = ()  # its flags on where the ranks run


@dataclass(frozen=True)
class Question:
    """Each field but `line` is a flag of the commands. `arguments` are further flags of vLLM's.

    `hwplugin.api.pasted.with_line` makes such a question of one that holds a whole command line.
    """

    model: str | Path
    device: str | Path
    arguments: Sequence[str] | None = None
    nodes: int | None = None
    devices_per_node: int | None = None
    topology: str | Path | None = None
    nodes_per_replica: int | None = None
    replicas: int | None = None
    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    dcp: int | None = None
    ep: bool | None = None
    eplb: bool = False
    eplb_config: str | Mapping[str, object] | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    max_model_len: str | int | None = None
    gpu_memory_utilization: str | float | None = None
    cpu_offload_gb: str | float | None = None
    max_num_batched_tokens: str | int | None = None
    mm_encoder_tp_mode: str | None = None
    speculative_config: str | Mapping[str, object] | None = None
    language_model_only: bool = False
    weights: str | None = None
    line: Line = field(default_factory=Line, kw_only=True)

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            most = MAX_DEVICES_PER_NODE if name == "devices_per_node" else MAX_DEVICES
            if value is not None and (type(value) is not int or not 1 <= value <= most):
                raise BadInputError(f"{name} is {value!r}.", f"Give an int from 1 to {most}.")
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool | None):
                raise BadInputError(f"{name} is {getattr(self, name)!r}.", "Give True or False.")
        as_path("topology", self.topology)
        if not isinstance(self.arguments, list | tuple | None):
            raise BadInputError(
                f"arguments is a {type(self.arguments).__name__}.",
                'Give a list of words, such as ["--max-num-seqs", "64"].',
            )

    def serve_arguments(self) -> list[str]:
        return self.own_arguments() + self.passed_on()

    def own_arguments(self) -> list[str]:
        words = []
        for name in _SERVE_OPTIONS:
            if (value := getattr(self, name)) is not None:
                words += [f"--{name.replace('_', '-')}", _as_word(value)]
        if self.language_model_only:
            words.append("--language-model-only")
        return words

    def options(self) -> Options:
        refuse_planned_options(self.passed_on())
        return replace(read_options(self.serve_arguments()), environment=self.line.environment)

    def files(self) -> ModelFiles:
        options = self.options()
        return find_model(str(self.model), options.revision, options.quantization)

    def wishes(self) -> Wishes:
        redundant = self.options().eplb_config
        return Wishes(self.tp, self.pp, self.dp, self.dcp, self.ep, self.eplb, redundant)

    def cluster(self) -> Cluster:
        device = find_device(str(self.device))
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
        config = with_options(files.read(), options)
        if self.weights is not None:
            config = with_weights(config, self.weights, RECORDS[cluster.device.backend])
        model = read_model(config)
        return Judge(model, options, cluster, self.nodes_per_replica, self.replicas)

    def passed_on(self) -> list[str]:
        return [_as_word(word) for word in self.arguments or ()]

    def _fabric(self, device: Device) -> Fabric:
        if not self.topology:
            return usual_fabric(device, self.devices_per_node or device.devices_per_node)
        fabric = read_fabric(Path(self.topology))
        record = RECORDS[device.backend]
        name, asked = fabric.chip or "", record.chip(device.chip)
        # Tools give some chips the same name, so only those that serve differently are told apart.
        is_unlike = (record.chip_called(name) or asked).support != asked.support
        if fabric.vendor != record.tool_vendor or record.refuses_chip_called(name) or is_unlike:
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


def as_path(name: str, value: object) -> Path | None:
    if not isinstance(value, str | Path | None):
        raise BadInputError(f"{name} is {value!r}.", "Give a file's path.")
    return Path(value) if value else None


def _as_word(value: object) -> str:
    return json.dumps(dict(value), default=str) if isinstance(value, Mapping) else str(value)
