"""The flags with which `plan` and `size` put prefill and decode apart, and what they print."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from hwplugin.api import roles as api
from hwplugin.api.roles import When
from hwplugin.api.split_results import SplitResult
from hwplugin.cli.verdicts import print_columns


def _option(help: str, metavar: str | None = None) -> object:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Prefill and decode apart")


_Device = Annotated[str | None, _option("By default, that of --device.", "NAME")]
_Nodes = Annotated[int | None, _option("By default, the planner divides --nodes.", "N")]
_PerNode = Annotated[int | None, _option("If it is not --devices-per-node.", "N")]
_Replicas = Annotated[int | None, _option("By default, as many as balance the roles.", "N")]
_Args = Annotated[str | None, _option('Its own flags of vllm serve, such as "-tp 4".', "FLAGS")]


@dataclass(frozen=True, kw_only=True)
class Roles(api.Roles):
    """The same fields, with what the command line needs to know about each."""

    split: Annotated[
        When | None,
        _option("auto takes a split if it is better. Any flag of a role implies always."),
    ] = None
    prefill_device: _Device = None
    prefill_nodes: _Nodes = None
    prefill_devices_per_node: _PerNode = None
    prefill_replicas: _Replicas = None
    prefill_args: _Args = None
    decode_device: _Device = None
    decode_nodes: _Nodes = None
    decode_devices_per_node: _PerNode = None
    decode_replicas: _Replicas = None
    decode_args: _Args = None
    node_ram_gib: Annotated[
        float | None, _option("A node's RAM, which must hold the host buffers.", "GIB")
    ] = None


def takes_roles(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command all of Roles' flags, which reach it as its keyword `roles`."""
    flags = inspect.signature(Roles).parameters
    own = [one for one in inspect.signature(command).parameters.values() if one.name != "roles"]

    @functools.wraps(command)
    def run(*arguments: object, **values: object) -> None:
        given = {name: values.pop(name, None) for name in flags}
        command(*arguments, roles=Roles(**given), **values)  # type: ignore[arg-type]  # it checks

    run.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
    return run


def print_split(split: SplitResult, roles: api.Roles, output: Path | None) -> None:
    prefill, decode, transfer = split.prefill, split.decode, split.transfer
    if not (prefill and decode and transfer):
        print("Prefill and decode cannot be put apart:")
        for problem in split.problems[: None if roles.when else 1]:
            print(f"  problem [{problem.rule}]: {problem.message}")
        return
    outcome = "better than" if split.is_better else "no better than"
    print(f"Prefill and decode apart are estimated to be {outcome} plain replicas:\n")
    print_columns(split.table())
    where = f"Prefill has {prefill.nodes} node(s), and decode {decode.nodes}."
    print(f"\n{'The roles share their nodes.' if split.shares_nodes else where}")
    copies = f", and {transfer.host_copies_ms:,.1f} ms to copy" * bool(prefill.host_buffer_gib)
    print(
        f"A prompt's cache of {transfer.bytes / 1e6:,.0f} MB takes {transfer.link_ms:,.1f} ms to "
        f"send{copies}. The TTFT includes that."
    )
    if prefill.host_buffer_gib:
        print(
            f"Host buffers take {prefill.host_buffer_gib:,.1f} GiB of a node's RAM for prefill, "
            f"and {decode.host_buffer_gib:,.1f} for decode."
        )
    for warning in split.warnings:
        print(f"! {warning.message}")
    print(*split.notes, sep="\n")
    if split.chosen and output:
        print(f"Saved the split to {output}.")
    elif split.is_better and not split.chosen:
        print("With --split auto or --split always, --output saves it.")
