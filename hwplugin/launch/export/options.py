"""What both formats are told besides the plan."""

import re
from dataclasses import dataclass

from hwplugin.errors import BadInputError
from hwplugin.launch.fleet.guarded_router import EXPOSING_FLAG
from hwplugin.launch.service.options import STOP_SECONDS

DEFAULT_NAME = "hwplugin"
# A role, a pod's index and a hash follow it in names that Kubernetes limits to 63 characters.
LONGEST_NAME = 30
# After the stop timeout, the launcher needs this long to kill what is left.
CLEAN_UP_SECONDS = 15


@dataclass(frozen=True)
class ExportOptions:
    name: str = DEFAULT_NAME
    router_port: int | None = None
    stop_seconds: int = STOP_SECONDS
    is_exposed_without_key: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", self.name) or (
            len(self.name) > LONGEST_NAME
        ):
            raise BadInputError(
                f"{self.name!r} cannot name a service.",
                f"Use up to {LONGEST_NAME} small letters, digits and inner hyphens, from a letter.",
            )

    def launch_flags(self) -> list[str]:
        return ["--restart", "--stop-timeout", str(self.stop_seconds)]

    def exposing_flags(self) -> list[str]:
        return [EXPOSING_FLAG] if self.is_exposed_without_key else []
