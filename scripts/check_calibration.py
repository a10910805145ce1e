"""Calibrates the planner with one run on this CPU, and compares it with runs at other rates.

    python scripts/check_calibration.py 1.5 0.75 2.25

The first rate calibrates. Keep the machine otherwise idle. See docs/sizing.md.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import hwplugin
from hwplugin import envs
from hwplugin.harness.server import LOOPBACK, VLLM_COMMAND, Server, running_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER_FLAGS = ["--dtype", "float32", "--max-model-len", "1024", "--no-enable-prefix-caching"]
INPUT_LEN = 128
OUTPUT_LEN = 32
WARM_UP_REQUESTS = 2


def measure(server: Server, rate: float, prompts: int, path: Path) -> None:
    flags = {
        "--host": LOOPBACK,
        "--port": server.port,
        "--model": MODEL,
        "--dataset-name": "random",
        "--input-len": INPUT_LEN,
        "--output-len": OUTPUT_LEN,
        "--request-rate": rate,
        "--num-prompts": prompts,
        "--num-warmups": WARM_UP_REQUESTS,
        "--temperature": 0,
        "--result-filename": path,
    }
    words = [str(word) for pair in flags.items() for word in pair]
    command = [*VLLM_COMMAND, "bench", "serve", "--ignore-eos", "--save-result", "--disable-tqdm"]
    environment = envs.for_child(no_proxy=LOOPBACK)
    subprocess.run([*command, *words], env=environment, stdout=subprocess.DEVNULL, check=True)


def compare(calibration: Path, measured: Path) -> str:
    run = json.loads(measured.read_bytes())
    rate = float(run["request_rate"])
    answer = hwplugin.check(
        MODEL, "host", arguments=SERVER_FLAGS, calibrate=calibration, request_rate=rate
    )
    assert answer.load
    figures = (
        ("TPOT", answer.load.tpot_ms, run["mean_tpot_ms"]),
        ("TTFT", answer.load.ttft_ms, run["mean_ttft_ms"]),
    )
    return f"{rate:g} a second: " + "; ".join(
        f"{name} estimated {ours:.1f} ms, measured {theirs:.1f}, ratio {ours / theirs:.2f}"
        for name, ours, theirs in figures
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rates", type=float, nargs="+", help="requests a second")
    parser.add_argument("--prompts", type=int, default=80, help="in each run")
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    arguments = parser.parse_args()
    os.environ["HWPLUGIN_BACKEND"] = "host"
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        paths = [folder / f"rate-{rate:g}.json" for rate in arguments.rates]
        with running_server(MODEL, SERVER_FLAGS, Path(scratch) / "server.log") as server:
            for rate, path in zip(arguments.rates, paths, strict=True):
                measure(server, rate, arguments.prompts, path)
        for path in paths:
            print(compare(paths[0], path))


if __name__ == "__main__":
    main()
