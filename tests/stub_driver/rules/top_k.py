"""The choice of tokens in vLLM's own indexer, in `_C`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    contiguous,
    dense_rows,
    exactly,
    needs_hopper,
    require,
    shaped,
    typed,
)

LOGITS = (torch.float32, torch.bfloat16)
MOST_CHOICES = 8192


def _check_rows(logits, indices, rows, strides, count):
    typed(LOGITS, logits=logits)
    require(logits.stride() == strides, "the strides must be those of logits")
    require(1 <= count <= MOST_CHOICES, f"no kernel picks {count}")
    exactly(torch.int32, (ANY, count), indices=indices)
    require(rows <= min(len(logits), len(indices)), "there are fewer rows than numRows")


def top_k_per_row_prefill(logits, rowStarts, rowEnds, indices, numRows, stride0, stride1, topK):
    _check_rows(logits, indices, numRows, (stride0, stride1), topK)
    exactly(torch.int32, (numRows,), rowStarts=rowStarts, rowEnds=rowEnds)


def top_k_per_row_decode(logits, seq_lens, indices, numRows, stride0, stride1, topK):
    _check_rows(logits, indices, numRows, (stride0, stride1), topK)
    typed(torch.int32, seq_lens=seq_lens)
    contiguous(seq_lens=seq_lens)


def persistent_topk(logits, lengths, output, workspace, k):
    require(k in (512, 1024, 2048), f"no kernel picks {k}")
    typed(LOGITS, logits=logits)
    shaped((ANY, ANY), logits=logits)
    dense_rows(logits=logits)
    typed(torch.int32, lengths=lengths)
    contiguous(lengths=lengths)
    require(lengths.dim() in (1, 2) and lengths.numel() == len(logits), "each row needs a length")
    exactly(torch.int32, (len(logits), k), output=output)
    typed(torch.uint8, workspace=workspace)


def cooperative_topk(logits, lengths, output, workspace, k, machine):
    needs_hopper(machine)  # for clusters of blocks
    persistent_topk(logits, lengths, output, workspace, k)
