"""Checks an installation. This process imports neither torch nor vLLM, so it outlives both."""

import subprocess
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from hwplugin.detect import REINSTALL, rival_plugins
from hwplugin.diagnostics.finding import Finding, Status
from hwplugin.diagnostics.installation import devices, machine
from hwplugin.diagnostics.installation.versions import check_versions
from hwplugin.errors import HwpluginError
from hwplugin.hardware.catalogue import record_of
from hwplugin.harness.isolation import call_isolated

PROBES = "hwplugin.diagnostics.installation.probes"
DEFAULT_SECONDS = 120
MEND_TORCH = f"Mend any failure above. If `import torch` still fails: {REINSTALL}"


@dataclass(frozen=True)
class Doctor:
    seconds: float = DEFAULT_SECONDS  # for each probe

    def examine(self) -> Iterator[Finding]:
        """Each finding as it is made, ready to be shared."""
        return (finding.redacted() for finding in self._examine())

    def _examine(self) -> Iterator[Finding]:
        yield from check_versions()
        yield from machine.check_settings()
        yield from self._rivals()
        choice = yield from self._ask("backend", "backend", "Repair the driver.")
        backend, reason = choice or (None, "")
        if backend:
            yield Finding("backend", Status.OK, f"{backend}, because {reason}.")
        elif choice:
            remedy = "Unset HWPLUGIN_BACKEND, and use the stock vLLM wheel with no other platform."
            yield Finding("backend", Status.WARNING, f"hwplugin steps aside: {reason}.", remedy)

        driver = (yield from self._ask("driver", "nvidia_driver", "Repair the driver.")) or {}
        torch = yield from self._ask("import torch", "torch_devices", MEND_TORCH, backend)
        yield from devices.check_nvidia_driver(driver, torch and torch["cuda"])
        if backend and (listing := record_of(backend).chip_listing):
            yield from devices.check_npu_driver(self._output_of(*listing))
        opened = torch and torch["devices"]
        yield from devices.check_visible_ids(driver.get("uuids", []), opened, backend)
        if torch:
            yield Finding("import torch", Status.OK, "It loads.")
            yield from devices.check_devices(opened, backend)
        if backend and torch:
            yield from self._patches(backend)
        yield from machine.check_compilers(backend)
        if backend and record_of(backend).has_vllms_kernels:
            yield machine.check_nvcc(self._output_of(machine.find_nvcc(), "--version"))
        yield from machine.check_limits()
        yield from machine.check_network()

    def _ask(
        self, name: str, probe: str, remedy: str, *arguments: Any
    ) -> Generator[Finding, None, Any]:
        """The probe's answer, or else None and a finding that says why."""
        try:
            return call_isolated(f"{PROBES}:{probe}", *arguments, seconds=self.seconds)
        except HwpluginError as error:
            yield Finding(name, Status.FAILED, error.cause, error.remedy or remedy)
            return None

    def _rivals(self) -> Iterator[Finding]:
        rivals, remedy = rival_plugins(), "Uninstall it, or set VLLM_PLUGINS=hwplugin."
        if not rivals:
            yield Finding("plugins", Status.OK, "vLLM loads no other platform plugin.")
        for plugin in rivals:
            name = f"plugin {plugin.name}"
            claims = yield from self._ask(name, "claims_this_machine", remedy, plugin.name)
            second = f"A second platform plugin is installed by {plugin.dist and plugin.dist.name}"
            if claims:
                detail = f"{second}. It claims this machine, and vLLM allows only one."
                yield Finding(name, Status.FAILED, detail, remedy)
            elif claims is not None:
                yield Finding(name, Status.WARNING, f"{second}. It stands aside here.", remedy)

    def _output_of(self, *command: str) -> str:
        """Empty where it is missing, fails or hangs."""
        try:
            return subprocess.check_output(
                command, text=True, errors="replace", timeout=self.seconds
            )
        except (OSError, subprocess.SubprocessError):
            return ""

    def _patches(self, backend: str) -> Iterator[Finding]:
        faults = yield from self._ask("patches", "moved_targets", REINSTALL, backend)
        if faults:
            yield Finding("patches", Status.FAILED, " ".join(faults), REINSTALL)
        elif faults is not None:
            yield Finding("patches", Status.OK, "Every target is where it should be.")
