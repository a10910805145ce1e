"""What `plan` and `size` are asked about prefill and decode on replicas of their own."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from pathlib import Path

from hwplugin.api.pasted import with_line
from hwplugin.api.question import Question
from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.topology.estimates.load import require_amount, require_count
from hwplugin.topology.machines.devices import Device, find_device
from hwplugin.topology.serving.layout import MAX_DEVICES
from hwplugin.topology.serving.roles import Role
from hwplugin.topology.serving.transfer import transfer_arguments

_COUNTS = ("nodes", "devices_per_node", "replicas")


class When(StrEnum):
    ALWAYS = "always"
    AUTO = "auto"  # where it is better
    NEVER = "never"  # it is not even compared


@dataclass(frozen=True, kw_only=True)
class Roles:
    """Each field is a flag of the commands. What a role leaves out is as for plain replicas."""

    split: str | None = None
    prefill_device: str | Path | None = None
    prefill_nodes: int | None = None
    prefill_devices_per_node: int | None = None
    prefill_replicas: int | None = None
    prefill_args: str | Sequence[str] | None = None
    decode_device: str | Path | None = None
    decode_nodes: int | None = None
    decode_devices_per_node: int | None = None
    decode_replicas: int | None = None
    decode_args: str | Sequence[str] | None = None
    node_ram_gib: float | None = None

    def __post_init__(self) -> None:
        if self.split not in (None, *When):
            raise BadInputError(f"split is {self.split!r}.", f"Give {' or '.join(When)}.")
        for name in (f"{role}_{count}" for role in Role for count in _COUNTS):
            if (value := getattr(self, name)) is not None:
                require_count(name, value, MAX_DEVICES)
        if self.node_ram_gib is not None:
            require_amount("node_ram_gib", self.node_ram_gib)
        if self.split == When.NEVER and self._describes_a_role:
            raise BadInputError("--split never rules out a role's flags.", "Leave out one of them.")

    @property
    def _describes_a_role(self) -> bool:
        names = (field.name for field in fields(self) if field.name.startswith(tuple(Role)))
        return any(getattr(self, name) is not None for name in names)

    @property
    def when(self) -> When | None:
        """None where a split is only compared, and never saved."""
        if self.split is None:
            return When.ALWAYS if self._describes_a_role else None
        return When(self.split)

    def are_weighed(self, question: Question, has_load: bool) -> bool:
        """Refuses a split that is asked for beside flags that rule it out."""
        if self.when is When.NEVER or not (self.when or has_load):
            return False
        obstacle = None
        if question.replicas:
            remedy = "Give --prefill-replicas and --decode-replicas, or neither."
            obstacle = BadInputError("--replicas counts plain replicas.", remedy)
        elif any(self._own(role, question).options().kv_transfer_config for role in Role):
            obstacle = BadInputError("A split sets --kv-transfer-config itself.", "Leave it out.")
        if obstacle and self.when:
            raise obstacle
        return obstacle is None

    def whole(self, question: Question) -> Question:
        """With the nodes of both roles. Plain replicas are compared on the same."""
        if self.when in (None, When.NEVER):
            return question
        prefill, decode = (self._own(role, question) for role in Role)
        given = [self.prefill_nodes, self.decode_nodes]
        is_unlike = prefill.cluster() != decode.cluster()
        spans = (own.nodes_per_replica or 1 for own in (prefill, decode))
        least = sum(nodes or span for nodes, span in zip(given, spans, strict=True))
        if not (any(given) or is_unlike):
            return self._with_room_on_a_cpu(question, (prefill, decode))
        if question.nodes and (question.nodes < least or (all(given) and question.nodes > least)):
            raise BadInputError(
                f"--nodes {question.nodes} counts both roles' nodes, and they need {least}.",
                "Correct it, or leave it out.",
            )
        return replace(question, nodes=question.nodes or least)

    def nodes(self, role: Role, total: int) -> int | None:
        """Where one role's are given, the other has the rest."""
        own, others = self.prefill_nodes, self.decode_nodes
        if role is Role.DECODE:
            own, others = others, own
        return own or (others and total - others)

    def replicas(self, role: Role) -> int | None:
        return self.prefill_replicas if role is Role.PREFILL else self.decode_replicas

    def questions(self, question: Question) -> list[Question]:
        """Prefill's and decode's. The transfer's flags come first, so that the user's count."""
        own = [self._own(role, question) for role in Role]
        backends = [_device(one).backend for one in own]
        return [
            replace(one, arguments=[*transfer_arguments(role, backend, peer), *one.passed_on()])
            for role, one, backend, peer in zip(Role, own, backends, backends[::-1], strict=True)
        ]

    def _own(self, role: Role, question: Question) -> Question:
        if words := _words(f"--{role}-args", getattr(self, f"{role}_args")):
            longer = replace(question, arguments=[*question.passed_on(), *words])
            longer = with_line(longer, seeks_cluster=True)
            question = replace(longer, line=replace(question.line, port=longer.line.port))
        else:  # only a role's own --port counts here
            question = replace(question, line=replace(question.line, port=None))
        device = getattr(self, f"{role}_device")
        if device is not None and find_device(str(device)) != _device(question):
            question = replace(question, device=device, devices_per_node=None, topology=None)
        if per_node := getattr(self, f"{role}_devices_per_node"):
            question = replace(question, devices_per_node=per_node)
        return question

    def _with_room_on_a_cpu(self, question: Question, own: Sequence[Question]) -> Question:
        """A CPU counts as one device, but runs as many workers as it is asked to."""
        is_open = (
            not (question.devices_per_node or question.topology) and (question.nodes or 1) == 1
        )
        if not (is_open and self.when is When.ALWAYS and RECORDS[_device(question).backend].is_cpu):
            return question
        workers = sum(
            (self.replicas(role) or 1) * (one.tp or 1) * (one.pp or 1) * (one.dp or 1)
            for role, one in zip(Role, own, strict=True)
        )
        return replace(question, devices_per_node=workers)


NO_ROLES = Roles()


def _device(question: Question) -> Device:
    return find_device(str(question.device))


def _words(flag: str, given: object) -> list[str]:
    remedy = 'Give flags of `vllm serve` in one pair of quotes, such as "-tp 4 --max-num-seqs 8".'
    if not isinstance(given, str | list | tuple | None):
        raise BadInputError(f"{flag} is a {type(given).__name__}.", remedy)
    try:
        return shlex.split(given) if isinstance(given, str) else list(given or ())
    except ValueError as error:
        raise BadInputError(f"{flag} cannot be read: {error}.", remedy) from None
