"""Hosts of the tests' own making: network namespaces joined by veth, each with its own /dev/shm.

They have no route to anything else. vLLM tells nodes apart by their shared memory.
"""

import contextlib
import ctypes
import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from hwplugin.harness.server import VLLM_COMMAND

INTERFACE = "link0"
CLONE_NEWNET = 0x40000000
# UCX lists the interfaces in /sys, which shows those of the namespace that mounted it. The rest of
# /sys stays, since Slurm needs the control groups under it.
_HOLD = """set -e
mount -t sysfs sys /dev/shm
for folder in class/net devices/virtual/net; do mount --bind /dev/shm/$folder /sys/$folder; done
umount /dev/shm
mount -t tmpfs shm /dev/shm
ip link set lo up
echo ready
exec cat"""


class Host:
    def __init__(self, address):
        self.address = address
        # It ends with its input, so even a test run that is killed leaves no namespace.
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", _HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (said := self.holder.stdout.readline()) != "ready\n":
            self.holder.communicate()
            raise OSError(said.strip())
        self.proc = Path(f"/proc/{self.holder.pid}")
        self.namespace = os.readlink(self.proc / "ns/net")
        self.prefix = ("nsenter", f"--target={self.holder.pid}", "--net", "--mount")
        self.vllm_command = (*self.prefix, *VLLM_COMMAND)
        self.settings = {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": INTERFACE}

    def run(self, *command, **options):
        command = [*self.prefix, *map(str, command)]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        if result.returncode:
            raise OSError(f"{' '.join(command)}: {result.stdout}{result.stderr}")
        return result.stdout

    @contextlib.contextmanager
    def entered(self):
        """The calling thread, and the threads that it starts, use this host's network."""
        with open("/proc/thread-self/ns/net") as home, open(self.proc / "ns/net") as here:
            _use_network(here)
            try:
                yield
            finally:
                _use_network(home)

    def processes(self):
        """All that were started here, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                is_here = os.readlink(f"/proc/{process.pid}/ns/net") == self.namespace
                if is_here and process.pid not in (self.holder.pid, os.getpid()):
                    found.append(process)
        return found

    def workers(self):
        return [process for process in self.processes() if "::Worker" in process.name()]

    def shared_files(self):
        return os.listdir(self.proc / "root/dev/shm")

    def listeners(self):
        """The local address and port of each listening TCP socket."""
        rows = self.run("ss", "--listening", "--tcp", "--numeric", "--no-header").splitlines()
        addresses = (row.split()[3].rpartition(":") for row in rows)
        return {(address, int(port)) for address, _, port in addresses}

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def close(self):
        self.kill_all()
        self.holder.communicate()


def _use_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as stack:
        try:
            head, other = (
                stack.enter_context(contextlib.closing(Host(f"10.77.0.{n}"))) for n in (1, 2)
            )
            far_end = ("peer", INTERFACE, "netns", other.holder.pid)
            head.run("ip", "link", "add", INTERFACE, "type", "veth", *far_end)
        except OSError as error:
            pytest.skip(f"making hosts needs root, util-linux and iproute2: {error}")
        for host in (head, other):
            host.run("ip", "address", "add", f"{host.address}/24", "dev", INTERFACE)
            host.run("ip", "link", "set", INTERFACE, "up")
        yield head, other


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return met
