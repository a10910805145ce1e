"""The saved plan: all that the nodes need to start a deployment, and no address or secret."""

import contextlib
import dataclasses
import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool

from hwplugin.errors import BadInputError
from hwplugin.hardware.records import Backend
from hwplugin.topology.files import read_json, validated
from hwplugin.topology.serving.arguments import refuse_planned_options, refuse_secrets
from hwplugin.topology.serving.layout import MAX_DEVICES, Layout
from hwplugin.topology.serving.placement import Placement

FORMAT_VERSION = 1
KIND = "a plan saved by `hwplugin plan --output`"
DEFAULT_PORT = 8000
MAX_PORT = 65535
PORTS_PER_REPLICA = 2  # besides its API: the master port and the DP RPC port
# Each API port has a block of internal ones, so that plans with different API ports can share
# a node. The blocks lie below the ports that Linux hands out by itself.
FIRST_INTERNAL_PORT = 20000
INTERNAL_PORT_BLOCKS = 3000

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

    def text(self) -> str:
        return json.dumps(self.model_dump(mode="json"), indent=2) + "\n"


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


def load_plan(path: Path) -> Plan:
    content = read_json(path, KIND)
    version = content.get("format_version")
    if type(version) is not int:
        raise BadInputError(f"{path} has no whole number as its format_version.", f"Name {KIND}.")
    if version > FORMAT_VERSION:
        raise BadInputError(
            f"{path} is a plan of format {version}, which is newer than this hwplugin's "
            f"format {FORMAT_VERSION}.",
            "Upgrade hwplugin, or make the plan again with this one.",
        )
    return _checked(content, path, KIND)


def save_plan(plan: Plan, path: Path) -> None:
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
    return plan
