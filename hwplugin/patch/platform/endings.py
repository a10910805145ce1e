"""How a server ends, on every backend: with the right status, and with no file left behind."""

from functools import partial

from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import Patch, Phase

_ENDINGS = "hwplugin.common.checks.endings"
_exit_patch = partial(
    Patch,
    phase=Phase.COMMAND,
    backends=frozenset(Backend),
    removable_when="`vllm serve` exits with a failure whenever no signal has asked it to stop.",
)

EXIT_PATCHES = (
    _exit_patch(
        name="server-exit",
        target="vllm.entrypoints.launchers.launcher:watchdog_loop",
        replacement=f"{_ENDINGS}:watchdog_loop",
        signature="(server, engine)",
        reason="A server whose engine has died would exit with 0.",
    ),
    _exit_patch(
        name="servers-exit",
        target="vllm.entrypoints.cli.serve:wait_for_completion_or_failure",
        replacement=f"{_ENDINGS}:wait_for_servers",
        signature="(api_server_manager, engine_manager, coordinator)",
        reason="With several API servers, the last line would not name the cause.",
    ),
    _exit_patch(
        name="headless-engines-exit",
        target="vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness",
        replacement=f"{_ENDINGS}:wait_for_engines",
        signature="(self)",
        reason="A headless node whose engine has died would exit with 0, and several API servers "
        "would outlive an engine that has left in good order.",
    ),
    _exit_patch(
        name="headless-workers-exit",
        target="vllm.v1.executor.multiproc_executor:MultiprocExecutor.start_worker_monitor",
        replacement=f"{_ENDINGS}:wait_for_workers",
        signature="(self, inline)",
        reason="A headless node whose worker has died would exit with 0.",
    ),
)
QUEUE_FILES = Patch(
    name="queue-files",
    target="vllm.distributed.device_communicators.shm_broadcast:MessageQueue.wait_until_ready",
    replacement="hwplugin.common.ranks.queue_files:wait_until_ready",
    phase=Phase.PLATFORM,
    backends=frozenset(Backend),
    signature="(self)",
    reason="A server that is killed would leave its queues' files in /dev/shm.",
    removable_when="a queue removes its file once every reader has mapped it.",
)
REMOTE_REPLIES = Patch(
    name="remote-replies",
    target="vllm.distributed.device_communicators.shm_broadcast:MessageQueue.dequeue",
    replacement="hwplugin.common.ranks.remote_replies:dequeue",
    phase=Phase.PLATFORM,
    backends=frozenset(Backend),
    signature="(self, timeout, indefinite)",
    reason="After a worker has died, requests would hang for 300 s while the engine waits for a "
    "reply from another node.",
    removable_when="a queue's shutdown also wakes a reader on another node.",
)
