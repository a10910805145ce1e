"""Where `vllm serve` begins to wait for its end. From there on, an end that nobody asked for fails.

vLLM has set its signal handlers by then. The registry imports this module before it replaces the
functions.
"""

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.launchers import launcher
from vllm.v1 import utils
from vllm.v1.engine.coordinator import DPCoordinator
from vllm.v1.engine.utils import CoreEngineProcManager
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from hwplugin.common.checks import last_words

_vllms_watchdog = launcher.watchdog_loop
_vllms_engine_monitor = CoreEngineProcManager.monitor_engine_liveness
_vllms_worker_monitor = MultiprocExecutor.start_worker_monitor


async def watchdog_loop(server: launcher.NoSignalServer, engine: EngineClient) -> None:
    """vLLM makes this task just before it sets its handlers, and runs it just after."""
    last_words.expect_a_signal()
    await _vllms_watchdog(server, engine)


def wait_for_servers(
    api_server_manager: utils.APIServerProcessManager,
    engine_manager: CoreEngineProcManager | None = None,
    coordinator: DPCoordinator | None = None,
) -> None:
    last_words.expect_a_signal()
    utils.wait_for_completion_or_failure(api_server_manager, engine_manager, coordinator)


def wait_for_engines(self: CoreEngineProcManager) -> None:
    last_words.expect_a_signal()
    _vllms_engine_monitor(self)
    # Only a wait for several API servers reads this. They would outlive an engine that left with 0.
    self.failed_proc_name = self.failed_proc_name or ", ".join(self.finished_procs())


def wait_for_workers(self: MultiprocExecutor, inline: bool = False) -> None:
    last_words.expect_a_signal()
    _vllms_worker_monitor(self, inline)
