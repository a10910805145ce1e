"""Starts a simulated boot in a process of its own."""

import json
import socket
import subprocess
import sys
from dataclasses import asdict, dataclass, field

import triton

from tests import stub_driver
from tests.environment import REPOSITORY, child_environment
from tests.stub_driver import models
from tests.stub_driver.machines import CARDS_PER_NODE, Machine

MTP = {"method": "mtp", "num_speculative_tokens": 2}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
# With vLLM's own sizes, a boot captures many more graphs.
SMALL = {
    "max_model_len": 32768,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 8192,
    "compilation_config": {
        "prefill_cudagraph_capture_token_sizes": [48],
        "decode_cudagraph_capture_request_sizes": [1, 16],
    },
}
LOOPBACK = "127.0.0.1"
LOG_TAIL = 6000  # characters
TIMEOUT_SECONDS = 1800


class BootError(Exception):
    """The engine died. The message is the end of its log."""


@dataclass(frozen=True)
class Boot:
    model: str
    card: int
    dcp: int = 1
    mtp: bool = False
    fp8: bool = False
    nixl: bool = False
    peer: bool = True
    flags: dict = field(default_factory=SMALL.copy)
    settings: dict = field(default_factory=dict)
    planted: tuple = ()  # names from `planted`

    def __str__(self):
        options = [name for name in ("mtp", "fp8", "nixl", "peer") if getattr(self, name)]
        return "-".join([self.model, f"sm{self.card}", f"dcp{self.dcp}", *options])

    @property
    def machine(self):
        return Machine(self.card, self.peer)

    def engine_arguments(self, folder):
        return {
            "model": models.write(self.model, folder),
            "tensor_parallel_size": CARDS_PER_NODE,
            "decode_context_parallel_size": self.dcp,
            "speculative_config": MTP if self.mtp else None,
            "kv_cache_dtype": "fp8_e4m3" if self.fp8 else "auto",
            "kv_transfer_config": NIXL if self.nixl else None,
            **self.flags,
        }

    def run(self, folder):
        """Returns the report, with the whole log."""
        environment = child_environment(
            **self.machine.driver_settings(),
            LD_LIBRARY_PATH=stub_driver.build(folder),
            HWPLUGIN_MLA_CHECK="0",  # it compares values
            VLLM_HAS_FLASHINFER_CUBIN="1",
            VLLM_NIXL_SIDE_CHANNEL_HOST=LOOPBACK,
            VLLM_NIXL_SIDE_CHANNEL_PORT=str(unused_port()),
            FLASHINFER_WORKSPACE_BASE=str(folder),
            VLLM_CACHE_ROOT=str(folder),
            TRITON_CACHE_DIR=triton.knobs.cache.dir,  # or torch.compile would start an empty one
            **self.settings,
        )
        request = {
            "machine": asdict(self.machine),
            "arguments": self.engine_arguments(folder),
            "planted": self.planted,
        }
        report, log = folder / "report.json", folder / "log"
        command = [sys.executable, "-m", "tests.stub_driver.dry_run", report, json.dumps(request)]
        with log.open("w") as output:
            streams = {"stdout": output, "stderr": output}
            subprocess.run(
                command, env=environment, cwd=REPOSITORY, timeout=TIMEOUT_SECONDS, **streams
            )
        if not report.exists():
            raise BootError(log.read_text()[-LOG_TAIL:])
        return json.loads(report.read_text()) | {"log": log.read_text()}


def shortcomings(boot, report):
    """What would have gone wrong on real cards, though the boot came to its end."""
    found = list(report["faults"])
    for kernel, size in report["shared_bytes"].items():
        if size > boot.machine.card.shared_bytes:
            found.append(f"{kernel} takes {size} bytes of shared memory")
    if report["spare_bytes"] < 0:
        found.append(f"the steps lack {-report['spare_bytes']} bytes")
    return found


def unused_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]
