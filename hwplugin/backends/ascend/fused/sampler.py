"""Sampling on an NPU, where the shifts of vLLM's seeded noise run on the slow AI CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.logger import init_logger

from hwplugin.portable.runner_kernels import PortableSampler
from hwplugin.portable.runner_kernels.sampling.noise import gumbel_noise_fp32

logger = init_logger(f"vllm.{__name__}")

CHECK_SEEDS = (-(2**63), 12345, 2**63 - 1)
CHECK_TOKENS = 4096
CHECK_TOLERANCE = 1e-2


def seeded_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=seeds.device)
    return gumbel_noise_fp32(seeds, positions, tokens)


def hashes_like_the_cpu(device: torch.device) -> bool:
    """The hash needs int32 products to wrap, which CANN does not promise."""
    seeds, positions = torch.tensor(CHECK_SEEDS), torch.arange(len(CHECK_SEEDS))
    on_device = seeded_noise(seeds.to(device), positions.to(device), CHECK_TOKENS).cpu()
    return torch.allclose(
        on_device, seeded_noise(seeds, positions, CHECK_TOKENS), 0, CHECK_TOLERANCE
    )


def draw_on_device(logits: Tensor) -> Tensor:
    """Tensor-parallel ranks draw alike: they share a seed, and make the same calls."""
    noise = torch.empty_like(logits, dtype=torch.float32).exponential_()
    return (logits - noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_()).argmax(1)


class AscendSampler(PortableSampler):
    """A batch in which no request gave a seed takes its noise from the device's generator."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.draw_unseeded: Callable[[Tensor], Tensor] = draw_on_device
        self._hash_device = self.sampling_states.seeds.gpu.device
        if not hashes_like_the_cpu(self._hash_device):
            logger.warning(
                "This NPU does not reproduce vLLM's seeded noise, so hwplugin makes it on the CPU. "
                "Steps with a seeded request will be slow."
            )
            self._hash_device = torch.device("cpu")

    def draw(self, logits: Tensor, rows: Tensor, requests: np.ndarray, positions: Tensor) -> Tensor:
        states = self.sampling_states
        if states.any_explicit_seed(requests):
            seeds = states.seeds.gpu[rows].to(self._hash_device)
            noise = seeded_noise(seeds, positions[: len(rows)].to(seeds.device), logits.shape[1])
            drawn = (logits + noise.to(logits.device)).argmax(1)
        else:
            drawn = self.draw_unseeded(logits)
        if not states.any_greedy(requests):
            return drawn
        return torch.where(states.temperature.gpu[rows] != 0, drawn, logits.argmax(1))
