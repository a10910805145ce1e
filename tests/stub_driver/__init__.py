"""An NVIDIA driver that describes one GPU and can run nothing."""

import subprocess
from pathlib import Path

LIBRARIES = {"libcuda.so.1": "cuda.c", "libnvidia-ml.so.1": "nvml.c"}


def build(folder, libraries=tuple(LIBRARIES)):
    """Returns the folder, for LD_LIBRARY_PATH."""
    for library in libraries:
        source = Path(__file__).with_name(LIBRARIES[library])
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / library, source], check=True)
    return str(folder)
