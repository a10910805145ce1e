"""The machines of the simulated boot: one node of eight equal cards."""

from dataclasses import dataclass
from types import SimpleNamespace

CARDS_PER_NODE = 8
KIB, GIB = 1 << 10, 1 << 30


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: int
    multiprocessors: int
    shared_bytes: int  # of one program
    has_nvlink: bool


CARDS = {
    80: Card("NVIDIA A100-SXM4-80GB", 80, 108, 163 * KIB, has_nvlink=True),
    89: Card("NVIDIA L40S", 48, 142, 99 * KIB, has_nvlink=False),
    90: Card("NVIDIA H100 80GB HBM3", 80, 132, 227 * KIB, has_nvlink=True),
    120: Card("NVIDIA RTX PRO 6000 Blackwell Server Edition", 96, 188, 99 * KIB, has_nvlink=False),
}


@dataclass(frozen=True)
class Machine:
    capability: int
    has_peer_access: bool

    @property
    def card(self):
        return CARDS[self.capability]

    @property
    def has_nvlink(self):
        return self.has_peer_access and self.card.has_nvlink

    @property
    def has_multicast(self):
        """It came with Hopper's NVSwitch."""
        return self.has_nvlink and self.capability >= 90

    def driver_settings(self):
        """What the stub driver's two libraries read."""
        return {
            "STUB_HAS_CONTEXT": "1",
            "STUB_GPU_COUNT": str(CARDS_PER_NODE),
            "STUB_CAPABILITY": str(self.capability),
            "STUB_NAME": self.card.name,
            "STUB_MEMORY_GIB": str(self.card.memory_gib),
            "STUB_PEER_ACCESS": str(int(self.has_peer_access)),
            "STUB_NVLINK": str(int(self.has_nvlink)),
        }

    def properties(self):
        """As torch gives them."""
        return SimpleNamespace(
            name=self.card.name,
            major=self.capability // 10,
            minor=self.capability % 10,
            total_memory=self.card.memory_gib * GIB,
            multi_processor_count=self.card.multiprocessors,
            shared_memory_per_block_optin=self.card.shared_bytes,
            is_integrated=False,
        )
