"""The plot of `hwplugin size`: what each speed of one request costs, on each device."""

from pathlib import Path

from hwplugin.api.size_results import SizeOption, SizeResult
from hwplugin.cli.bench_plot import MARKERS, WIDTH_INCHES
from hwplugin.topology.sizing import Demand

HEIGHT_INCHES = 6
LABEL_SPACING = 1.15  # in cost, so that labels do not cover each other


def save_cost_plot(path: Path, result: SizeResult, demand: Demand) -> None:
    from matplotlib.figure import Figure  # an optional extra

    is_priced = all(option.cost_per_hour is not None for option in result.frontier)
    by_device: dict[str, list[SizeOption]] = {}
    for option in result.frontier:
        by_device.setdefault(option.device, []).append(option)
    figure = Figure((WIDTH_INCHES, HEIGHT_INCHES), layout="constrained")
    axes = figure.subplots()
    for index, (device, options) in enumerate(by_device.items()):
        speeds = [1000 / option.load.tpot_ms for option in options if option.load]
        costs = [(is_priced and option.cost_per_hour) or option.devices for option in options]
        label = device.replace("$", r"\$")  # or matplotlib reads a file's name as a formula
        axes.plot(speeds, costs, marker=MARKERS[index % len(MARKERS)], label=label)
        last_labelled = 0.0
        for option, speed, cost in zip(options, speeds, costs, strict=True):
            if cost < last_labelled * LABEL_SPACING:
                continue
            last_labelled = cost
            text = f"{option.nodes} nodes, {option.name}"
            axes.annotate(text, (speed, cost), (5, -10), textcoords="offset points", size=7)
    if demand.tpot_ms:
        axes.axvline(1000 / demand.tpot_ms, color="grey", linestyle="--", label="--tpot-ms")
    axes.set(
        xlabel="estimated tokens a second for each request",
        ylabel="cost an hour" if is_priced else "devices",
        yscale="log",
    )
    axes.margins(x=0.15)
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.grid(alpha=0.3, which="both")
    if by_device:
        axes.legend()
    figure.suptitle(f"For {demand}", wrap=True)
    figure.savefig(path)
