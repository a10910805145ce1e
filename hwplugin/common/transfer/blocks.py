"""The block format, and the copies between it and a layer's own cache.

A block is [KV heads, tokens, key + value], or [1, tokens, latent + rope], in the cache's type.
Each head is one run of bytes, so a rank can read its own heads from a peer with another TP.
"""

import numpy as np
import torch
from torch import Tensor


class BufferedLayer:
    """One layer's cache, and the buffer in RAM through which its blocks come and go.

    `cache` is vLLM's [pages, heads, tokens, width]. An attention backend that uses that memory in
    its own way must say how, or its peer would get wrong values and no error:

    - `cache_parts(cache)` gives views, each [pages, tokens, heads, a share of the width];
    - `cache_columns()` gives the column of vLLM's that each of their columns holds.
    """

    def __init__(self, layer: object, cache: Tensor, blocks: int) -> None:
        impl = getattr(layer, "impl", None)
        lay_out = getattr(impl, "cache_parts", None)
        parts = lay_out(cache) if lay_out else (cache.transpose(1, 2),)
        # A kernel may want pages that are smaller than a block.
        self._parts = [part.unflatten(0, (blocks, -1)) for part in parts]
        self._widths = [part.shape[-1] for part in parts]
        columns = getattr(impl, "cache_columns", lambda: None)()
        self._columns = None if columns is None else torch.tensor(columns, device="cpu")

        _, pages, page_tokens, heads, _ = self._parts[0].shape
        # numpy's zeros take no memory until they are written.
        memory = torch.from_numpy(np.zeros(cache.nbytes, np.uint8)).view(cache.dtype)
        self.buffer = memory.view(blocks, heads, pages * page_tokens, sum(self._widths))
        self._by_token = self.buffer.transpose(1, 2).unflatten(1, (pages, page_tokens))

    def save(self, ids: Tensor, ids_on_device: Tensor) -> None:
        blocks = torch.cat([part[ids_on_device] for part in self._parts], -1).cpu()
        if self._columns is not None:
            blocks = blocks[..., self._columns.argsort()]
        self._by_token[ids] = blocks

    def load(self, ids: Tensor, ids_on_device: Tensor) -> None:
        blocks = self._by_token[ids]
        if self._columns is not None:
            blocks = blocks[..., self._columns]
        blocks = blocks.contiguous().to(ids_on_device.device)
        for part, values in zip(self._parts, blocks.split(self._widths, -1), strict=True):
            part[ids_on_device] = values
