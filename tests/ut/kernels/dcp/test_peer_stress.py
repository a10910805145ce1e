"""The host build of the peer merge under stress and sanitizers. The nightly suite has more."""

import shutil
import subprocess

import pytest
import torch

from hwplugin.kernels import native
from hwplugin.kernels.dcp import peer
from tests.environment import REPOSITORY, child_environment

DRIVER = REPOSITORY / "tests" / "peer_stress" / "stress.c"
SANITIZERS = {
    "plain": [],
    "thread": ["-fsanitize=thread"],
    "address": ["-fsanitize=address"],
    "undefined": ["-fsanitize=undefined", "-fno-sanitize-recover=all"],
}
RUN_SECONDS = 1800


def stress(folder, sanitizer, world, calls, dtype=torch.bfloat16, sources=native.SOURCES):
    program = folder / "stress"
    flags = [flag for flag in native.gcc().command if flag not in ("-shared", "-fPIC")]
    flags += [*SANITIZERS[sanitizer], peer.dtype_flag(dtype), f"-I{sources}", "-g1", "-pthread"]
    subprocess.run([*flags, DRIVER, "-lm", "-o", program], check=True)
    return subprocess.run(
        [*fixed_addresses(), program, str(world), str(calls), "1"],
        # LeakSanitizer needs ptrace, which containers often refuse.
        env=child_environment(TSAN_OPTIONS="halt_on_error=1", ASAN_OPTIONS="detect_leaks=0"),
        capture_output=True,
        text=True,
        timeout=RUN_SECONDS,
        check=False,
    )


def fixed_addresses():
    """gcc 12's sanitizers crash at start-up under the wide address randomisation of new kernels."""
    prefix = ["setarch", "-R"]
    if shutil.which("setarch") is None:
        return []
    refused = subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode
    return [] if refused else prefix


def assert_survives(folder, sanitizer, world, calls, dtype=torch.bfloat16):
    process = stress(folder, sanitizer, world, calls, dtype)
    assert (process.returncode, process.stderr) == (0, "")
    # Some of the calls did not fit in a slot.
    assert int(process.stdout) > calls


@pytest.mark.parametrize(
    ("sanitizer", "world", "calls"),
    [("plain", 2, 100_000), ("thread", 3, 5_000), ("address", 3, 5_000)],
)
def test_rounds_of_changing_sizes_and_random_delays(tmp_path, sanitizer, world, calls):
    assert_survives(tmp_path, sanitizer, world, calls)


RACE = "ThreadSanitizer: data race"
WRONG = "wrong result"
FAULTS = {
    # Not always a race: a rank may overwrite its slot and publish before the other has looked.
    "one-slot": ("plain", "peer_protocol.h", "epoch % 2 * call->slot_bytes", "0", WRONG),
    "relaxed-store": ("thread", "peer_host.c", "__ATOMIC_RELEASE", "__ATOMIC_RELAXED", RACE),
    "relaxed-load": ("thread", "peer_host.c", "__ATOMIC_ACQUIRE", "__ATOMIC_RELAXED", RACE),
    "row-past-the-output": (
        "address",
        "peer_host.c",
        "row < rows_per_rank(round)",
        "row <= rows_per_rank(round)",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "row-past-the-slot": (
        "address",
        "peer_protocol.h",
        "epoch % 2 * call->slot_bytes",
        "epoch % 2 * (call->slot_bytes + 64)",
        "AddressSanitizer: use-after-poison",
    ),
    "stale-slot": (
        "plain",
        "peer_protocol.h",
        "return slot_row(round, rank, epoch, row)",
        "return slot_row(round, rank, epoch + 1, row)",
        WRONG,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, fault):
    sanitizer, name, right, wrong, report = FAULTS[fault]
    sources = shutil.copytree(native.SOURCES, tmp_path / "csrc")
    text = (sources / name).read_text()
    assert text.count(right) == 1
    (sources / name).write_text(text.replace(right, wrong))
    process = stress(tmp_path, sanitizer, 2, 100_000, sources=sources)
    assert process.returncode != 0
    assert report in process.stderr
