"""One unit for every node. A file on each node holds its index, the addresses and the secrets."""

import getpass
import shutil
import sysconfig
from pathlib import Path

from hwplugin.errors import BadInputError, InstallationError
from hwplugin.launch.export.options import CLEAN_UP_SECONDS, ExportOptions
from hwplugin.launch.plan import AnyPlan, SplitPlan
from hwplugin.launch.processes import has_several_groups, processes_by_node

SETTINGS_FOLDER = "/etc/hwplugin"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
UNIT = """\
# Save as /etc/systemd/system/{name}.service on every node that has work.
# {settings} holds secrets such as VLLM_API_KEY{variables}.
[Unit]
Description=vLLM through hwplugin ({name})
Wants=network-online.target
After=network-online.target remote-fs.target
StartLimitIntervalSec=0

[Service]
Type=exec
User={user}
WorkingDirectory={folder}/
Environment={path}
EnvironmentFile={optional}{settings}
ExecStart={command}
# Only the launcher is signalled, so that it can drain.
KillMode=mixed
TimeoutStopSec={stop_seconds}
# A follower ends with status 0 when its head is stopped. Status 2 is bad input.
Restart=always
RestartPreventExitStatus=2
RestartSec=5
LimitMEMLOCK=infinity
LimitNOFILE=1048576

[Install]
WantedBy=multi-user.target
"""


def unit(plan: AnyPlan, plan_file: Path, options: ExportOptions) -> str:
    """For this user, this folder and this installation, at the same paths on every node."""
    scripts = sysconfig.get_path("scripts")
    program = shutil.which("hwplugin", path=scripts) or shutil.which("hwplugin")
    if program is None:
        raise InstallationError("There is no `hwplugin` command.", "Put it on the PATH.")
    words = ["launch", str(plan_file.absolute()), *options.launch_flags()]
    if any(options.router_port in part.ports() for part in plan.parts()):
        raise BadInputError(
            f"The plan uses port {options.router_port}.", "Give the router another."
        )
    if options.router_port:
        words += ["--router-port", str(options.router_port), *options.exposing_flags()]
    command = [_quoted(program), *(_quoted(word).replace("$", "$$") for word in words)]
    variables = _node_variables(plan, has_router=bool(options.router_port))
    for flag, variable in variables.items():
        command += [flag, f"${{{variable}}}"]
    return UNIT.format(
        name=options.name,
        settings=f"{SETTINGS_FOLDER}/{options.name}.env",
        optional="" if variables else "-",
        variables="".join(f", and {variable} for {flag}" for flag, variable in variables.items()),
        user=_bare(getpass.getuser()),
        folder=_bare(str(Path.cwd()).rstrip("/")),
        path=_quoted(f"PATH={Path(program).parent}:{SYSTEM_PATH}"),
        command=" ".join(command),
        stop_seconds=options.stop_seconds + CLEAN_UP_SECONDS,
    )


def _node_variables(plan: AnyPlan, has_router: bool) -> dict[str, str]:
    variables = {}
    if len(processes_by_node(plan)) > 1:
        variables["--node-rank"] = "NODE_RANK"
    if any(part.nodes_per_replica > 1 for part in plan.parts()):
        variables["--head"] = "HEAD"
    if has_several_groups(plan) and (has_router or isinstance(plan, SplitPlan)):
        variables["--first-node"] = "FIRST_NODE"
    return variables


def _quoted(word: str) -> str:
    escaped = (
        letter if letter.isprintable() and letter not in '"\\' else _escaped(letter)
        for letter in word.replace("%", "%%")
    )
    return f'"{"".join(escaped)}"'


def _escaped(letter: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in letter.encode(errors="surrogateescape"))


def _bare(text: str) -> str:
    """For the settings that know no quoting."""
    if not text.isprintable():
        raise BadInputError(f"A unit cannot name {text!r}.", "Export from another folder.")
    return text.replace("%", "%%")
