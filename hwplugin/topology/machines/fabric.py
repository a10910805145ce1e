"""How the devices of one node are linked. Devices are named by their ids."""

from dataclasses import dataclass

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Fabric:
    devices: tuple[int, ...]
    islands: Groups | None = None  # NVLink or HCCS; None where the source does not say
    numa_groups: Groups = ()
    switch_groups: Groups = ()  # under one PCIe switch, or two dies of one card
    vendor: str | None = None  # nvidia or ascend
    chip: str | None = None
    memory_mib: tuple[int, ...] = ()
    link_kinds: tuple[str, ...] = ()
    nic_count: int | None = None
    warnings: tuple[str, ...] = ()

    def device_order(self) -> tuple[int, ...]:
        """vLLM's TP groups are runs of ranks, so close devices must stand next to each other."""
        levels = [
            {device: min(group) for group in groups for device in group}
            for groups in (self.islands or (), self.numa_groups, self.switch_groups)
        ]
        return tuple(
            sorted(
                self.devices, key=lambda device: [*(of.get(device, -1) for of in levels), device]
            )
        )
