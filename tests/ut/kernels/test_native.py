"""Libraries are built once, kept by what went into them, and never used half-written."""

import os
import signal
import time

import pytest

from hwplugin.errors import UnsupportedError
from hwplugin.kernels import native
from tests.ut.kernels.ranks import SILENCE_SECONDS, run_ranks, start_child

SOURCE = '#include "answer.h"\nint answer(void) { return BASE + EXTRA; }\n'
FLAGS = ["-DEXTRA=2"]


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "csrc"
    folder.mkdir()
    (folder / "answer.c").write_text(SOURCE)
    (folder / "answer.h").write_text("#define BASE 40\n")
    monkeypatch.setattr(native, "SOURCES", folder)
    monkeypatch.setenv("HWPLUGIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return folder


class Wrapped:
    """gcc behind a script that counts builds. `instead` changes them, but not their key."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "version").write_text("1")
        (folder / "builds").touch()
        self.instead('gcc -shared -fPIC "$@"')
        script = (
            'if [ "$1" = --version ]; then cat version; exit; fi; '
            "echo >> builds; for output; do :; done; . ./action"
        )
        self.compiler = native.Compiler(("sh", "-c", script, "cc"), ("--version",), "Mend it.")

    def instead(self, action):
        self.folder.joinpath("new").write_text(action)
        self.folder.joinpath("new").replace(self.folder / "action")

    @property
    def builds(self):
        return len((self.folder / "builds").read_text())

    def answer(self, flags=FLAGS):
        return native.load(self.compiler, "answer.c", flags).answer()


@pytest.fixture
def cc(tmp_path):
    return Wrapped(tmp_path)


def wait_for_file(path):
    deadline = time.monotonic() + SILENCE_SECONDS
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def cached(tmp_path):
    return [path.suffix for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"]


def test_the_real_gcc_builds_a_library_that_runs():
    assert native.load(native.gcc(), "answer.c", FLAGS).answer() == 42


def test_a_second_use_compiles_nothing(cc):
    assert (cc.answer(), cc.answer(), cc.answer(tuple(FLAGS)), cc.builds) == (42, 42, 42, 1)


def test_whatever_changes_the_output_gives_a_new_library(cc, sources, tmp_path):
    assert cc.answer() == 42
    assert cc.answer(["-DEXTRA=3"]) == 43
    (sources / "answer.h").write_text("#define BASE 50\n")
    assert cc.answer() == 52
    (sources / "answer.c").write_text(SOURCE.replace("+", "-"))
    assert cc.answer() == 48
    (tmp_path / "version").write_text("2")
    assert (cc.answer(), cc.builds) == (48, 5)


def test_processes_that_ask_at_once_build_once(cc):
    def ask(rank, gather):
        gather(None)
        return cc.answer()

    cc.instead('sleep 0.3; gcc -shared -fPIC "$@"')
    assert (run_ranks(4, ask), cc.builds) == ([42] * 4, 1)


def test_a_failed_build_is_neither_used_nor_kept(cc, tmp_path):
    cc.instead('echo half > "$output"; echo disk full >&2; exit 1')
    with pytest.raises(UnsupportedError, match=r"answer\.c could not be built: disk full\. Mend"):
        cc.answer()
    assert cached(tmp_path) == []
    cc.instead('gcc -shared -fPIC "$@"')
    assert cc.answer() == 42


def test_a_build_that_hangs_is_given_up(cc, monkeypatch):
    monkeypatch.setattr(native, "BUILD_SECONDS", 0.5)
    cc.instead("echo a warning >&2; exec sleep 60")
    with pytest.raises(UnsupportedError, match="timed out"):
        cc.answer()


def test_the_compiler_of_a_killed_process_cannot_spoil_the_next_build(cc, tmp_path):
    wait = "for i in $(seq 3000); do [ -e {} ] && break; sleep 0.02; done".format
    cc.instead(f'echo half > "$output"; : > started; {wait("built")}; : > "$output"; : > spoilt')
    victim = start_child(cc.answer)
    wait_for_file(tmp_path / "started")
    os.kill(victim.pid, signal.SIGKILL)
    victim.join()
    cc.instead(f'gcc -shared -fPIC "$@"; : > built; {wait("spoilt")}')
    assert (cc.answer(), cc.builds) == (42, 2)


def test_what_a_killed_build_left_is_removed(cc, tmp_path):
    cc.instead('echo half > "$output"; kill -KILL $PPID')
    start_child(cc.answer).join()
    assert cached(tmp_path) == [".partial"]
    cc.instead('gcc -shared -fPIC "$@"')
    assert (cc.answer(), cached(tmp_path)) == (42, [".so"])


def test_no_compiler_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnsupportedError, match=r"could not be built: .*'gcc'\. Install gcc\."):
        native.load(native.gcc(), "answer.c", FLAGS)


def test_no_nvcc_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(native.metadata, "files", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"could not be built: .*'nvcc'\. Install g\+\+"):
        native.load(native.nvcc([80]), "answer.c")


# Permissions do not stop root, so these fail in other ways.
@pytest.mark.parametrize("folder", ["csrc/answer.c/cache", "~no-such-user/cache"])
def test_a_cache_that_cannot_be_written_is_a_clear_error(cc, monkeypatch, folder):
    monkeypatch.setenv("HWPLUGIN_CACHE_DIR", folder)
    with pytest.raises(UnsupportedError, match="HWPLUGIN_CACHE_DIR to a folder that can be"):
        cc.answer()


DAMAGES = {
    "truncated": lambda content: content[:8192],
    "emptied": lambda content: b"",
    "zeroed in the middle": lambda content: content[:4096] + bytes(4096) + content[8192:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_built_again(cc, damage):
    library = native.build(cc.compiler, "answer.c", FLAGS)
    library.write_bytes(DAMAGES[damage](library.read_bytes()))
    # In a process of its own, since loading such a file ends in a signal.
    assert run_ranks(1, lambda rank, gather: cc.answer()) == [42]
    assert (cc.answer(), cc.builds) == (42, 2)


def test_a_full_disk_is_not_blamed_on_the_compiler(cc, tmp_path):
    cc.instead("cat version > /dev/full")
    with pytest.raises(UnsupportedError, match="No space left on device") as refusal:
        cc.answer()
    assert refusal.value.remedy.startswith(f"Make room in {tmp_path / 'cache'}")


def test_a_library_that_cannot_be_loaded_names_the_folder_to_empty(cc, tmp_path):
    cc.instead('echo not a library > "$output"')
    with pytest.raises(UnsupportedError, match=f"Empty {tmp_path / 'cache'}"):
        cc.answer()


def test_the_cache_may_be_the_working_folder(cc, monkeypatch):
    monkeypatch.setenv("HWPLUGIN_CACHE_DIR", ".")
    assert cc.answer() == 42


def test_the_default_cache_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("HWPLUGIN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert native.cache_folder() == tmp_path / ".cache" / "hwplugin"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert native.cache_folder() == tmp_path / "xdg" / "hwplugin"
