"""How far an estimate of speed can be trusted, and what it leaves out."""

from collections.abc import Mapping

from hwplugin.topology.case import Case
from hwplugin.topology.estimates.load import Latency
from hwplugin.topology.estimates.pace import fit_of
from hwplugin.topology.estimates.step import DRAFT_ACCEPTANCE
from hwplugin.topology.machines.devices import Device

_UNCERTAIN_SOURCES = ("Assumed", "Not checked")


def on_error(device: Device) -> list[str]:
    fit = fit_of(device.backend)
    errors = fit.errors
    if errors is None:
        return [
            f"The speeds of {device.name} are assumed, and may be off by several times. "
            "`--calibrate` fits them to a run of yours."
        ]
    notes = [
        f"Against {errors.rows} published runs on {', '.join(fit.devices)}, the median error is "
        f"{errors.tpot_median}% for the time between tokens (nine in ten within "
        f"{errors.tpot_nine_in_ten}%), and {errors.ttft_median}% for the time to the first "
        f"(within {errors.ttft_nine_in_ten}%). None of them ran hwplugin."
    ]
    if device.name not in fit.devices:
        notes.append(f"None ran on {device.name} either, so expect more. `--calibrate` helps.")
    return notes


def on_overload(latency: Latency) -> str:
    load = latency.load
    served = latency.output_tokens_per_s / load.output_len
    note = f"A replica does not keep up: it serves about {served:.3g} requests a second."
    if load.max_concurrency:
        return f"{note} The wait for one of the {load.max_concurrency:,} clients is not counted."
    return (
        f"{note} Its queue grows for as long as the load lasts, and the time to the first token "
        f"is the mean of {load.prompts:,} requests."
    )


def on_device(device: Device) -> list[str]:
    doubts = [source for source in device.sources if source.startswith(_UNCERTAIN_SOURCES)]
    return [f"Some figures of {device.name} are uncertain. {' '.join(doubts)}"] if doubts else []


def left_out(case: Case, counts_transfer: bool = False) -> list[str]:
    model = case.model
    options = case.options
    layout = case.layout
    has_mtp = options.has_drafts and bool(model.draft_layers)
    omissions = {
        "hits in the prefix cache": True,
        "requests of unequal length": True,
        "uneven use of the experts": layout.ep,
        "images": case.loads_tower,
        f"speculation by {options.speculative_config}": options.speculative_config and not has_mtp,
        "the overlap of micro-batches": options.has_micro_batches,
        "LoRA adapters": options.enable_lora,
        "KV transfer": options.kv_transfer_config and not counts_transfer,
        "cache that is offloaded": options.kv_offloading_size,
    }
    notes = [f"The speeds leave out {_listed(omissions)}."]
    unmeasured = {
        "PP": layout.pp > 1,
        "DP": layout.dp > 1,
        "DCP": layout.dcp > 1,
        "linear attention": model.is_hybrid,
        "offloaded weights": options.cpu_offload_gb,
    }
    if any(unmeasured.values()):
        notes.append(f"The published runs have nothing on {_listed(unmeasured)}.")
    if model.is_sparse:
        notes.append("The two published runs of sparse attention were slower than estimated.")
    if model.experts and case.hardware.host_calls:
        notes.append(
            "On this backend, published runs with experts took up to five times as long over "
            "their prompts as estimated."
        )
    if has_mtp:
        notes.append(
            f"Each MTP draft is assumed to be accepted {DRAFT_ACCEPTANCE:.0%} of the time."
        )
    if model.is_pooling or options.runner == "pooling":
        notes.append("A pooling model writes no tokens, so only its time to the first one counts.")
    return notes


def _listed(candidates: Mapping[str, object]) -> str:
    *most, last = (name for name, applies in candidates.items() if applies)
    return f"{', '.join(most)} and {last}" if most else last
