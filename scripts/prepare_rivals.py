"""Copies vLLM's MLA kernels from the installed vLLM into a folder for `hwplugin tune --rivals`."""

import argparse
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from hwplugin.bench.kernel.rival_folder import FILES

DEFAULT_FOLDER = Path(__file__).resolve().parent.parent / ".rivals"


def main() -> str | None:
    """The error, if there is one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER)
    folder = parser.parse_args().folder
    vllm = find_spec("vllm")
    if vllm is None or vllm.origin is None:
        return "error: vLLM is not installed. Run this in the environment that serves."
    packages = Path(vllm.origin).parent.parent
    try:
        for name in FILES:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(packages / name, folder / name)
        # The files are vLLM's, so git must ignore them wherever the folder is.
        (folder / "vllm" / ".gitignore").write_text("*\n")
    except OSError as error:
        return f"error: {error}. It needs vLLM's CUDA wheel, and a folder that can be written."
    print(f"Copied {len(FILES)} files of vLLM to {folder}.")
    return None


if __name__ == "__main__":
    sys.exit(main())
