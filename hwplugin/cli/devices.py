"""`hwplugin devices`: the devices that the planner knows."""

from hwplugin.cli.output import JsonFlag, print_json, print_table
from hwplugin.topology.machines.devices import Device, catalogue

HEADERS = ("name", "kind", "GiB", "memory GB/s", "bf16 TFLOPS", "in a node", "island", "link GB/s")


def devices(as_json: JsonFlag = False) -> None:
    """List the devices that --device can name. It also takes a JSON file of your own."""
    if as_json:
        print_json({"devices": [device.model_dump() for device in catalogue()]})
        return
    print_table("Devices", HEADERS, map(_row, catalogue()))
    print("--json gives every figure, with its source or its assumption.")


def _row(device: Device) -> tuple[object, ...]:
    backend = f"sm{device.capability}" if device.capability else device.backend
    figures = (device.memory_gib, device.memory_gb_per_s, device.tflops, device.devices_per_node)
    island = device.island_size if device.island_size > 1 else "none"
    link = f"{device.island_gb_per_s:g}"
    return (device.name, backend, *(f"{figure:g}" for figure in figures), island, link)
