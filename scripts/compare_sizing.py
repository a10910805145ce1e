"""Asks `hwplugin size` and NVIDIA's aiconfigurator the same questions, and times both.

    python scripts/compare_sizing.py ../shared/planner/models path/to/aiconfigurator

The folder holds each model's config under owner--name/. Give aiconfigurator 0.12.0 an environment
of its own, and keep the machine otherwise idle. See docs/sizing.md.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

MODELS = ("Qwen/Qwen3-32B", "Qwen/Qwen3-235B-A22B-FP8", "deepseek-ai/DeepSeek-V3")
OURS = (
    "--device h200 --device ascend-910b --request-rate 50 --input-len 2000 --output-len 500 "
    "--ttft-ms 2000 --tpot-ms 50 --json"
)
THEIRS = (
    "--system h200_sxm --backend vllm --target-request-rate 50 --isl 2000 --osl 500 "
    "--ttft 2000 --tpot 50 --no-color"
)
THEIR_BEST = re.compile(r"^agg Top Configurations.*?\n(\| Rank.*?)\n.*?\n(\|.*?)\n", re.M | re.S)
THEIR_COLUMNS = ("total_gpus (used)", "parallel", "TTFT", "tokens/s/user")


def timed(*command: object) -> tuple[str, float]:
    start = time.perf_counter()
    done = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout, time.perf_counter() - start


def our_answer(printed: str) -> str:
    best = next(one for one in json.loads(printed)["options"] if one["device"] == "h200")
    layout = {key: best[key] for key in ("tp", "pp", "dp", "dcp", "ep")}
    load = best["load"]
    return f"{best['devices']} GPUs, {layout}, TTFT {load['ttft_ms']}, TPOT {load['tpot_ms']}"


def their_answer(printed: str) -> str:
    """With prefill and decode in one engine, as ours is."""
    found = THEIR_BEST.search(printed)
    if not found:
        return "no answer without separate prefill and decode"
    names, values = ([cell.strip() for cell in line.split("|")] for line in found.groups())
    row = dict(zip(names, values, strict=True))
    return ", ".join(f"{name} {row[name]}" for name in THEIR_COLUMNS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("configs", type=Path)
    parser.add_argument("aiconfigurator", type=Path)
    arguments = parser.parse_args()
    hwplugin = Path(sys.executable).with_name("hwplugin")
    for model in MODELS:
        config = arguments.configs / model.replace("/", "--")
        ours, our_seconds = timed(hwplugin, "size", config, *OURS.split())
        theirs, their_seconds = timed(
            arguments.aiconfigurator, "cli", "default", "--model", model, *THEIRS.split()
        )
        print(f"{model}: {our_seconds / their_seconds:.3f} of the time")
        print(f"  hwplugin, {our_seconds:.2f} s: {our_answer(ours)}")
        print(f"  aiconfigurator, {their_seconds:.1f} s: {their_answer(theirs)}", flush=True)


if __name__ == "__main__":
    main()
