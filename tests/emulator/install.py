"""Installs torch-npu and builds the stand-in CANN toolkit, once, in a cache folder."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from filelock import FileLock

NATIVE = Path(__file__).resolve().with_name("native")
PYPROJECT = NATIVE.parents[2] / "pyproject.toml"

# Each is a link to libascendcl.so, so that they share one state.
LINKED_LIBRARIES = (
    "acl_op_compiler",
    "acl_tdt_channel",
    "ge_runner",
    "graph",
    "hccl",
    "hcomm",
    "nnopbase",
    "opapi",
)
# The first pattern that matches gives the body, in runtime.c, of a function not written by hand.
GENERATED = (
    (r"aclnn(Init|Finalize)$", "succeed"),
    (r"aclnn|aclopCompileAndExecute|aclrtLaunchKernel|rtKernelLaunch", "launch_kernel"),
    (r"acl(op)?Create", "create_handle"),
    (r"aclrt(Mem(cpy|set|Export|Import)|Ipc|Launch|HostRegister|PointerGet)", "not_emulated"),
    (r"", "succeed"),
)


def wheel():
    """The folder that holds torch_npu. In the test environment itself it would break torch."""
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    (requirement,) = (r for r in project["optional-dependencies"]["ascend"] if "torch-npu" in r)

    def install(folder):
        if importlib.util.find_spec("uv"):
            installer = ["uv", "pip", "install", "--compile-bytecode", "--python", sys.executable]
        else:
            installer = ["pip", "install"]
        _run(sys.executable, "-m", *installer, "--no-deps", "--target", folder, requirement)

    version = re.sub(r"[^\w.]+", "-", requirement)
    return _cached(f"{version}-{sysconfig.get_config_var('SOABI')}", install)


def toolkit(wheel_folder):
    """A folder laid out as CANN's, whose libraries define whatever that torch_npu looks for."""
    digest = hashlib.sha256(wheel_folder.name.encode())
    for source in (*sorted(NATIVE.iterdir()), Path(__file__)):
        digest.update(source.read_bytes())
    return _cached(f"cann-{digest.hexdigest()[:16]}", lambda folder: _build(folder, wheel_folder))


def _cached(name, create):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hwplugin-emulator"
    cache.mkdir(parents=True, exist_ok=True)
    folder, draft = cache / name, cache / f"{name}.draft"
    with FileLock(cache / "lock"):
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            create(draft)
            draft.rename(folder)
    return folder


def _build(folder, wheel_folder):
    libraries = folder / "lib64"
    libraries.mkdir()
    for package in ("compiler", "opp/built-in", "runtime"):  # torch_npu checks that they exist
        (folder / package).mkdir(parents=True)
    (folder / "generated.h").write_text(_generated_functions(wheel_folder))
    shared = ["-O1", "-Wall", "-shared", "-fPIC", "-o"]
    _run("gcc", "-I", folder, *shared, libraries / "libascendcl.so", *sorted(NATIVE.glob("*.c")))
    _run("g++", *shared, libraries / "liballocator_keys.so", NATIVE / "allocator_keys.cpp")
    (folder / "nnal").mkdir()
    _run("g++", *shared, folder / "nnal" / "libatb.so", NATIVE / "atb.cpp")
    for name in LINKED_LIBRARIES:
        (libraries / f"lib{name}.so").symlink_to("libascendcl.so")


def _generated_functions(wheel_folder):
    """Reads names from the binaries' strings: torch_npu finds most functions with dlsym."""
    package = wheel_folder / "torch_npu"
    pattern = re.compile(rb"\0((?:acl|Msprof|rt[A-Z])\w+)(?=\0)")
    names = set()
    for binary in (*package.glob("_C.*.so"), *package.glob("lib/lib*npu*.so")):
        names.update(name.decode() for name in pattern.findall(binary.read_bytes()))
    # A kernel is a pair of functions, and the strings may hold only one of the names.
    for name in [name for name in names if name.startswith("aclnn")]:
        kernel = re.sub(r"Get(Max)?WorkspaceSize$", "", name)
        names.update((kernel, f"{kernel}GetWorkspaceSize"))
    for source in NATIVE.glob("*.c"):
        names.difference_update(re.findall(r"\bacl\w+", source.read_text()))
    lines = []
    for name in sorted(names):
        body = next(body for pattern, body in GENERATED if re.match(pattern, name))
        lines.append(f'long {name}(void) __attribute__((alias("{body}")));\n')
    return "".join(lines)


def _run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(result.args)} failed:\n{result.stdout}{result.stderr}")
