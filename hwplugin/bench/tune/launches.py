"""One call for the dense and the sparse attention kernel, so that jobs can treat them alike."""

from collections.abc import Callable
from functools import partial

import torch

from hwplugin.bench.kernel import sparse_problem
from hwplugin.bench.kernel.problem import Problem
from hwplugin.kernels.mla.decode import mla_decode
from hwplugin.kernels.mla.tiling import Card, Family, Tiling
from hwplugin.kernels.sparse import triton_ops as sparse_triton
from hwplugin.kernels.sparse.cases import Arguments

Attention = Callable[..., tuple[torch.Tensor, torch.Tensor]]


def kernel(family: Family, card: Card, tiling: Tiling | None = None) -> Attention:
    launcher: Attention = mla_decode if family == "dense" else sparse_triton.attend
    return partial(launcher, card=card, tiling=tiling)


def arguments(family: Family, problem: Problem, device: torch.device) -> Arguments:
    if family == "dense":
        return problem.allocate(device).arguments()
    return sparse_problem.attention_arguments(problem, device)
