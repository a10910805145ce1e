"""Builds the libraries in csrc/ on first use, and keeps them by the hash of what went in."""

import ctypes
import errno
import hashlib
import os
import platform
import shutil
import subprocess
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import filelock

from hwplugin import envs
from hwplugin.errors import UnsupportedError

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources in the package. An editable install leaves them in the checkout.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
BUILD_SECONDS = 300
_X86_FLAGS = ("-mprefer-vector-width=512",)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_NO_ROOM_ERRORS = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    # Arguments that make it print all that decides its output, beside the sources and the flags.
    identify: tuple[str, ...]
    remedy: str


def gcc() -> Compiler:
    """For this very CPU. The predefined macros name its instructions, so a cache can be shared."""
    flags = ("-O3", "-march=native", "-fno-trapping-math", "-shared", "-fPIC")
    return Compiler(
        ("gcc", *flags, *(_X86_FLAGS if platform.machine() == "x86_64" else ())),
        identify=("-E", "-dM", "-x", "c", os.devnull),
        remedy="Install gcc.",
    )


def nvcc(capabilities: Sequence[int]) -> Compiler:
    """The one that comes with vLLM matches torch's CUDA, so it goes before the one on PATH."""
    try:
        files = metadata.files("nvidia-cuda-nvcc") or []
    except metadata.PackageNotFoundError:
        files = []
    bundled = next((str(file.locate()) for file in files if file.name == "nvcc"), None)
    program = bundled or shutil.which("nvcc") or "nvcc"
    libraries = Path(program).parent.parent / "lib"
    targets = (f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in capabilities)
    return Compiler(
        (program, "-O3", "-shared", "-Xcompiler=-fPIC", f"-L{libraries}", *targets),
        identify=("--version",),
        remedy="Install g++, and nvcc 12.8 or newer.",
    )


def cache_folder() -> Path:
    folder = Path(envs.CACHE_DIR.get() or Path(envs.XDG_CACHE_HOME.get() or "~/.cache", "hwplugin"))
    try:
        # dlopen would look for a bare file name on the library path.
        return folder.expanduser().absolute()
    except RuntimeError:
        raise UnsupportedError(
            f"The cache {folder} is in a home folder that this system does not know.",
            "Set HWPLUGIN_CACHE_DIR to a folder that can be written.",
        ) from None


def build(compiler: Compiler, source: str, flags: Sequence[str] = ()) -> Path:
    """The library's path. Ranks that ask at once wait for the one that builds it."""
    command = [*compiler.command, str(SOURCES / source), *flags, "-lm"]
    key = hashlib.sha256(repr((*compiler.command, *flags)).encode())
    key.update(_run([*compiler.command, *compiler.identify], source, compiler).encode())
    for path in (SOURCES / source, *sorted(SOURCES.glob("*.h"))):
        key.update(path.read_bytes())
    library = cache_folder() / f"{Path(source).stem}-{key.hexdigest()[:16]}.so"
    if _is_intact(library):
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock"), timeout=2 * BUILD_SECONDS):
        if not _is_intact(library):
            # A build that is cut short must not be found under the final name. Each has a name of
            # its own, since a killed process's compiler goes on writing without the lock.
            unfinished = library.with_suffix(f".{uuid.uuid4().hex}.partial")
            try:
                _run([*command, "-o", str(unfinished)], source, compiler)
                _append_checksum(unfinished)
                unfinished.replace(library)
            finally:
                for leftover in library.parent.glob(f"{library.stem}.*.partial"):
                    leftover.unlink(missing_ok=True)
    return library


def load(compiler: Compiler, source: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(build(compiler, source, flags)))
    except OSError as error:
        raise UnsupportedError(
            f"The library built from {source} could not be stored or loaded: {error}.",
            f"Empty {cache_folder()}, or set HWPLUGIN_CACHE_DIR to a folder that can be written.",
        ) from None


def _append_checksum(library: Path) -> None:
    """The loader ignores what follows a library, and one file can be replaced in one step."""
    with library.open("r+b") as file:
        file.write(hashlib.sha256(file.read()).digest())
        file.flush()
        os.fsync(file.fileno())


def _is_intact(library: Path) -> bool:
    """Loading a truncated library raises nothing: it kills the process with SIGBUS."""
    try:
        content = library.read_bytes()
    except FileNotFoundError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _run(command: Sequence[str], source: str, compiler: Compiler) -> str:
    try:
        return subprocess.run(
            command,
            check=True,
            capture_output=True,
            text=True,
            timeout=BUILD_SECONDS,
            env=envs.for_child(LC_ALL="C"),  # so that _remedy can read its messages
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        printed = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else ""
        cause = printed or str(error)
        raise UnsupportedError(
            f"{source} could not be built: {cause}.", _remedy(cause, compiler)
        ) from None


def _remedy(cause: str, compiler: Compiler) -> str:
    if not any(os.strerror(code) in cause for code in _NO_ROOM_ERRORS):
        return compiler.remedy
    return (
        f"Make room in {cache_folder()} and in the folder for temporary files, or set "
        "HWPLUGIN_CACHE_DIR and TMPDIR to folders that have some."
    )
