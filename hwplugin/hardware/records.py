"""The shape of a backend's record and of a chip's. Both are plain data."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from hwplugin import envs
from hwplugin.errors import UnsupportedError
from hwplugin.hardware.abilities import Ability, Level
from hwplugin.hardware.dispatch import Dispatch

# Among a chip's `lacks`: it then holds such weights as floats.
WEIGHT_ONLY_MATMUL = "product of floats with integer weights"


class Backend(StrEnum):
    """In the order in which detection tries them."""

    CUDA = "cuda"
    ASCEND = "ascend"
    HOST = "host"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Of a chip's attention operators. None means that there is no such limit."""

    block_size: int | None = None  # the only one
    most_requests: int | None = None  # in a step
    most_context: int | None = None  # tokens of one request on one device
    most_cache_elements: int | None = None  # of one layer


@dataclass(frozen=True, kw_only=True)
class Chip:
    """The devices of one backend that can all do the same."""

    name: str
    support: Mapping[Level, Collection[Ability]]
    otherwise: Level = Level.REFUSED  # for the abilities that `support` leaves out
    limits: Limits = Limits()
    tool_names: str = ".*"  # a pattern for what the vendor's tool calls these devices
    soc_versions: Collection[int] = ()  # what the vendor's runtime reports for them
    opt_in: envs.EnvVariable[bool] | None = None  # without which it is refused
    model_runner: str | None = None  # the class's path, where it is not the backend's usual one
    communicator: str | None = None  # likewise
    selftest_items: str | None = None  # likewise
    attention: str | None = None  # likewise, the name of its attention backend
    lacks: Collection[str] = ()  # those of the backend's operators that it does not have
    dispatch: Dispatch | None = None
    has_vector_collectives: bool = False
    skips_negative_places: bool = False  # where it sums the rows of a token's experts

    def level(self, ability: Ability) -> Level:
        levels = (level for level, abilities in self.support.items() if ability in abilities)
        return next(levels, self.otherwise)

    def missing_opt_in(
        self, overrides: Mapping[str, str] = envs.NO_OVERRIDES
    ) -> UnsupportedError | None:
        if self.opt_in is None or self.opt_in.under(overrides).get():
            return None
        return UnsupportedError(
            f"hwplugin serves on the {self.name} only if asked to, since less is known of it.",
            f"Set {self.opt_in.name}=1, and run `hwplugin selftest` first.",
        )


@dataclass(frozen=True)
class Signs:
    """How a kind of device shows itself, whatever the state of its software."""

    device_files: str
    pci_vendor: str
    pci_class_prefix: str

    def find(self, root: Path) -> str | None:
        if device_file := min(root.glob(self.device_files), default=None):
            return f"/{device_file.relative_to(root)}"
        for device in sorted(root.glob("sys/bus/pci/devices/*")):
            vendor, pci_class = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.strip() == self.pci_vendor and pci_class.startswith(self.pci_class_prefix):
                return f"PCI device {device.name}"
        return None


class Probe(Protocol):
    """A module that looks at this machine for one backend, without loading torch."""

    def find_devices(self, root: Path) -> str | None:
        """Why the backend should serve here, if it should. Raises for a broken driver."""

    def require_software(self, reason: str) -> None:
        """Raises if what the backend needs is missing. It was chosen for `reason`."""


@dataclass(frozen=True)
class Vendor:
    """The variables that a launcher sets for the vendor's libraries."""

    devices: envs.EnvVariable[str] | None
    address_variables: tuple[str, ...] = (envs.VLLM_HOST_IP.name,)
    interface_variables: tuple[str, ...] = (envs.GLOO_SOCKET_IFNAME.name,)
    defaults: tuple[tuple[str, str], ...] = ()
    needs_ascending_ids: bool = False
    resource: str = "GPU"  # to Ray, and in lower case to Slurm
    pod_resource: str | None = None  # to Kubernetes, as the vendor's device plugin has it
    host_files: tuple[str, ...] = ()  # that a pod needs and the container runtime does not mount


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """How a backend's workers come to the size of their cache."""

    default_utilization: float | None = None  # None ignores --gpu-memory-utilization
    reserve_gib: float = 0  # what no utilisation gives them
    is_shared: bool = False  # a node's workers have one memory between them
    fixed_overhead_gib: float | None = None  # None where it grows with the step's tokens
    runtime_gib: float = 0  # of the vendor's libraries, in every worker
    # The buffers of collectives, by the link between the devices, and those of the experts' group.
    island_collectives_gib: float = 0
    pcie_collectives_gib: float = 0
    expert_collectives_gib: float = 0
    cache_share: float = 1  # of what is free
    most_cache_bytes: int | None = None  # by default, of all of a node's workers
    # Where the backend bounds its own scratch memory: the tokens that an expert layer works on at
    # a time, and the tokens times heads of earlier context that an MLA prompt expands at a time.
    expert_slice_tokens: int | None = None
    context_chunk_rows: int | None = None


@dataclass(frozen=True, kw_only=True)
class HostCalls:
    """Where a step without graphs waits for the CPU to issue its operators."""

    fused_layer: int  # the calls of one layer, with every faster path
    plain_layer: int  # and with none
    replayed_layer: int  # and in a graph


@dataclass(frozen=True, kw_only=True)
class BackendRecord:
    """Code is named by its path, so that reading a record loads none of it."""

    name: Backend
    chips: tuple[Chip, ...]  # the first stands for the backend where the chip is not known
    device_type: str  # torch's
    collectives: str  # the library, as torch.distributed names it
    vendor: Vendor
    memory: MemoryUse

    platform_class: str
    patches: str  # a module whose INSTALLS lists what the backend puts into vLLM
    selftest_items: str
    probe: str | None = None  # None for the backend that serves where no other does
    chip_finder: str | None = None  # a function for the chip in use, where there are several
    torch_extension: str | None = None  # the module that teaches torch the device type

    tool_vendor: str | None = None  # as `hwplugin topology` reports it
    chip_listing: tuple[str, ...] = ()  # a command that names the chips and opens none
    refused_tool_names: str | None = None  # a pattern for the chips that it cannot serve
    other_chips_remedy: str = ""
    graphs_switch: envs.Speedup | None = None
    prolog_switch: envs.Speedup | None = None
    prolog_hidden_sizes: Collection[int] = ()
    host_calls: HostCalls | None = None

    has_vllms_kernels: bool = False  # or else it is built on the portable layer
    runs_triton: bool = False  # compiled or interpreted
    decodes_weights: bool = False  # so a quantised checkpoint takes the memory of floats
    has_fp8_caches: bool = True
    has_cache_groups: bool = True  # so a sliding window's old blocks are freed
    # Its KV transfer goes through a buffer in RAM, as large as the cache, and so must its peer's.
    transfers_through_host: bool = False
    sparse_dcp_warning: str | None = None
    meta_device_stand_in: Backend | None = None  # builds its models for `check --verify`
    serving_rival: str | None = None  # what `bench serve` compares it with

    @property
    def is_cpu(self) -> bool:
        return self.device_type == "cpu"

    def chip(self, name: str | None = None) -> Chip:
        """Raises KeyError for a name that none of its chips has."""
        return {chip.name: chip for chip in self.chips}[name] if name else self.chips[0]

    def chip_called(self, tool_name: str) -> Chip | None:
        return next((one for one in self.chips if re.fullmatch(one.tool_names, tool_name)), None)

    def refuses_chip_called(self, tool_name: str) -> bool:
        """A name that we have never seen is not refused for its name alone."""
        return bool(self.refused_tool_names and re.fullmatch(self.refused_tool_names, tool_name))

    def refusal_of_chip(self, description: str) -> UnsupportedError:
        ours = ", ".join(chip.name for chip in self.chips)
        return UnsupportedError(
            f"{description} is none of the chips that hwplugin serves on: {ours}.",
            self.other_chips_remedy,
        )
