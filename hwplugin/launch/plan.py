"""The saved plan: all that the nodes need to start a deployment, and no address or secret."""

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool

from hwplugin.errors import BadInputError
from hwplugin.hardware.records import Backend
from hwplugin.topology.files import read_json, validated
from hwplugin.topology.serving.arguments import option_value, refuse_planned_options, refuse_secrets
from hwplugin.topology.serving.layout import MAX_DEVICES, Layout
from hwplugin.topology.serving.placement import Placement
from hwplugin.topology.serving.roles import Role

FORMAT_VERSION = 1
ROLES_FORMAT_VERSION = 2
KIND = "a plan saved by `hwplugin plan --output`"
DEFAULT_PORT = 8000
MAX_PORT = 65535
PORTS_PER_REPLICA = 2  # besides its API: the master port and the DP RPC port
# Each API port has a block of internal ones, so that plans with different API ports can share
# a node. The blocks lie below the ports that Linux hands out by itself.
FIRST_INTERNAL_PORT = 20000
INTERNAL_PORT_BLOCKS = 3000
# Likewise for the ports on which the engines of a plan with roles greet each other.
FIRST_TRANSFER_PORT = 29100
TRANSFER_PORT_BLOCKS = 199  # a prime, so that round ports such as 8000 and 9000 get different ones
TRANSFER_PORT_BLOCK = 16
# And for the one on which the first node hears from the other groups.
FIRST_REPORT_PORT = 17000
_SERVED_NAME = "--served-model-name"

Count = Annotated[int, Field(strict=True, ge=1, le=MAX_DEVICES)]
Index = Annotated[int, Field(strict=True, ge=0, le=MAX_DEVICES)]
Port = Annotated[int, Field(strict=True, ge=1, le=MAX_PORT)]
Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class SavedLayout(BaseModel, extra="forbid", frozen=True):
    tp: Count
    pp: Count
    dp: Count
    dcp: Count
    ep: StrictBool
    eplb: StrictBool = False


class Plan(BaseModel, extra="forbid", frozen=True):
    format_version: Literal[1]
    model: Annotated[Word, Field(min_length=1)]
    device: Word
    backend: Backend
    layout: SavedLayout
    nodes: Count
    device_order: Annotated[tuple[Index, ...], Field(min_length=1)]
    nodes_per_replica: Count
    replicas: Count
    port: Port
    internal_port: Port
    serve_arguments: tuple[Word, ...] = ()

    def placement(self) -> Placement:
        layout = Layout(**self.layout.model_dump())
        return Placement(
            layout, self.nodes, self.device_order, self.nodes_per_replica, self.replicas
        )

    def api_ports(self) -> range:
        """One for each replica on a node."""
        return range(self.port, self.port + min(self.replicas, self.placement().side_by_side))

    def internal_ports(self) -> range:
        """The launchers' link, and then each replica's rendezvous."""
        count = 1 + PORTS_PER_REPLICA * len(self.api_ports())
        return range(self.internal_port, self.internal_port + count)

    def ports(self) -> list[int]:
        """All that the plan names on a node."""
        return [*self.api_ports(), *self.internal_ports()]

    def has_tls(self) -> bool:
        return option_value(self.serve_arguments, "--ssl-certfile") is not None

    def cluster_nodes(self) -> range:
        return range(self.nodes)

    def parts(self) -> tuple["Plan", ...]:
        return (self,)

    def text(self) -> str:
        return _text(self)


class RolePlan(Plan, frozen=True):
    """The replicas of one role. Its `serve_arguments` hold the flags of the transfer too."""

    format_version: Literal[1] = Field(default=1, exclude=True)
    role: Role
    first_node: Index
    transfer_port: Port

    def transfer_ports(self) -> range:
        """One for each data-parallel engine of each replica on a node."""
        count = len(self.api_ports()) * self.layout.dp
        return range(self.transfer_port, self.transfer_port + count)

    def ports(self) -> list[int]:
        return [*super().ports(), *self.transfer_ports()]

    def cluster_nodes(self) -> range:
        return range(self.first_node, self.first_node + self.nodes)


class SplitPlan(BaseModel, extra="forbid", frozen=True):
    """Prefill and decode on replicas of their own."""

    format_version: Literal[2]
    roles: tuple[RolePlan, RolePlan]  # prefill, then decode

    @property
    def nodes(self) -> int:
        return max(part.cluster_nodes().stop for part in self.roles)

    def parts(self) -> tuple[Plan, ...]:
        return self.roles

    def text(self) -> str:
        return _text(self)


AnyPlan = Plan | SplitPlan


def digest(plan: AnyPlan) -> str:
    return hashlib.sha256(plan.text().encode()).hexdigest()


def report_port(plan: AnyPlan) -> int:
    return FIRST_REPORT_PORT + plan.parts()[0].port % INTERNAL_PORT_BLOCKS


def make_plan(
    model: str,
    device: str,
    backend: str,
    placement: Placement,
    serve_arguments: Sequence[str],
    port: int = DEFAULT_PORT,
) -> Plan:
    block = PORTS_PER_REPLICA + 1
    internal_port = FIRST_INTERNAL_PORT + port % INTERNAL_PORT_BLOCKS * block
    most_slots = len(placement.device_order)
    if -most_slots < port - internal_port < most_slots * block:
        internal_port = port + most_slots
    content: dict[str, Any] = dataclasses.asdict(placement) | {
        "format_version": FORMAT_VERSION,
        "model": model,
        "device": device,
        "backend": backend,
        "port": port,
        "internal_port": internal_port,
        "serve_arguments": tuple(serve_arguments),
    }
    del content["layout"]["redundant_experts"]  # they stand in --eplb-config, with its other keys
    return _checked(content, "The deployment", "a valid plan")


def make_split_plan(prefill: Plan, decode: Plan, share_nodes: bool = False) -> SplitPlan:
    """Decode's nodes follow prefill's. Roles that share nodes need other devices and ports."""
    first = _in_role(prefill, Role.PREFILL, 0, lowest_port=0)
    decode_node = 0 if share_nodes else prefill.nodes
    taken = first.transfer_ports().stop if share_nodes else 0
    second = _in_role(decode, Role.DECODE, decode_node, lowest_port=taken)
    plan = SplitPlan(format_version=2, roles=(first, second))
    _check_roles(plan, "The deployment")
    return plan


def _in_role(plan: Plan, role: Role, first_node: int, lowest_port: int) -> RolePlan:
    port = FIRST_TRANSFER_PORT + plan.port % TRANSFER_PORT_BLOCKS * TRANSFER_PORT_BLOCK
    return RolePlan(
        **dict(plan), role=role, first_node=first_node, transfer_port=max(port, lowest_port)
    )


def load_plan(path: Path) -> AnyPlan:
    content = read_json(path, KIND)
    version = content.get("format_version")
    if type(version) is not int:
        raise BadInputError(f"{path} has no whole number as its format_version.", f"Name {KIND}.")
    if version > ROLES_FORMAT_VERSION:
        raise BadInputError(
            f"{path} is a plan of format {version}, which is newer than this hwplugin's "
            f"format {ROLES_FORMAT_VERSION}.",
            "Upgrade hwplugin, or make the plan again with this one.",
        )
    if version == ROLES_FORMAT_VERSION:
        plan = validated(SplitPlan, content, path, KIND)
        _check_roles(plan, path)
        return plan
    return _checked(content, path, KIND)


def save_plan(plan: AnyPlan, path: Path) -> None:
    """Readers see the old file or the new one, never a part of either."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".plan-{secrets.token_hex(8)}"
    remedy = "Name a file in a folder that exists and that you can write to."
    try:
        if path.exists() and not path.is_file():
            raise BadInputError(f"{path} is not a regular file.", remedy)
        with draft.open("xb") as file:
            file.write(plan.text().encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise BadInputError(f"Cannot write {path}: {error.strerror}.", remedy) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _checked(content: dict[str, Any], source: object, kind: str) -> Plan:
    plan = validated(Plan, content, source, kind)
    _check(plan, source)
    return plan


def _check(plan: Plan, source: object) -> None:
    placement = plan.placement()
    refuse_secrets(plan.model, plan.serve_arguments)
    refuse_planned_options(plan.serve_arguments)
    if len(set(plan.device_order)) < len(plan.device_order):
        raise BadInputError(f"{source} lists a device twice.", "Correct its device_order.")
    if objection := placement.objection() or placement.layout.objection():
        raise BadInputError(objection, "Choose the layout and the nodes with `hwplugin plan`.")
    api, internal = plan.api_ports(), plan.internal_ports()
    if max(api[-1], internal[-1]) > MAX_PORT or set(api) & set(internal):
        raise BadInputError(
            f"{source} needs API ports {api[0]} to {api[-1]} and internal ports {internal[0]} to "
            f"{internal[-1]}, which must not overlap or pass {MAX_PORT}.",
            "Choose another port.",
        )


def _check_roles(plan: SplitPlan, source: object) -> None:
    prefill, decode = plan.roles
    if (prefill.role, decode.role) != tuple(Role):
        raise BadInputError(f"{source} has the wrong roles.", "List prefill, and then decode.")
    if min(prefill.first_node, decode.first_node) != 0:
        raise BadInputError(f"{source} gives node 0 no role.", "Set one role's first_node to 0.")
    names = {(one.model, option_value(one.serve_arguments, _SERVED_NAME)) for one in plan.roles}
    if len(names) > 1:
        raise BadInputError(
            f"{source} names the model differently in its roles, and a request passes both.",
            f"Give both the same model and the same {_SERVED_NAME}.",
        )
    for part in plan.roles:
        _check(part, source)
        _refuse_clashing_ports(part.ports(), source)
    if set(prefill.cluster_nodes()) & set(decode.cluster_nodes()):
        _check_shared_nodes(prefill, decode, source)


def _check_shared_nodes(prefill: RolePlan, decode: RolePlan, source: object) -> None:
    remedy = "Give each role its own nodes, with first_node."
    if max(prefill.nodes_per_replica, decode.nodes_per_replica) > 1:
        raise BadInputError(f"{source} has roles that share nodes and also span nodes.", remedy)
    shared = set(prefill.device_order) & set(decode.device_order)
    if shared and prefill.backend is decode.backend:
        raise BadInputError(f"{source} gives device {min(shared)} to both roles.", remedy)
    _refuse_clashing_ports([*prefill.ports(), *decode.ports()], source)


def _refuse_clashing_ports(ports: list[int], source: object) -> None:
    for port, uses in Counter(ports).items():
        if uses > 1 or port > MAX_PORT:
            fault = "twice on one node" if uses > 1 else f"and the last is {MAX_PORT}"
            raise BadInputError(
                f"{source} needs port {port}, {fault}.",
                "Choose another port, internal_port or transfer_port.",
            )


def _text(plan: BaseModel) -> str:
    return json.dumps(plan.model_dump(mode="json"), indent=2) + "\n"
