"""Addresses for meta tensors, which have none, and the count of the bytes that they would take."""

import bisect
import ctypes
import weakref

import torch

FIRST_ADDRESS = 0x700000000000
ALIGNMENT = 512  # of torch's caching allocator


class Memory:
    """No address is handed out twice, so one that was freed never looks alive again."""

    def __init__(self, total_bytes):
        self.live_bytes = self.peak_bytes = 0
        self.limit_bytes = total_bytes  # vLLM caps torch's allocator once it has sized the cache
        self.next_address = FIRST_ADDRESS
        self._addresses = {}  # of each living storage
        self._sizes = {}  # of each living allocation, in rising order of address
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._driver.stubPhysicalBytes.restype = ctypes.c_uint64
        self._driver.stubIsAccessible.argtypes = (ctypes.c_uint64, ctypes.c_uint64)

    @property
    def mapped_bytes(self):
        return self._driver.stubPhysicalBytes()

    @property
    def used_bytes(self):
        return self.live_bytes + self.mapped_bytes

    def start_of(self, storage):
        """A storage that is new to the card is allocated here."""
        key, size = storage._cdata, storage.nbytes()
        start = self._addresses.get(key)
        if start is None:
            weakref.finalize(storage, self._free, key)
        elif self._sizes.get(start, size) < size:  # it was resized, and so moves
            self._free(key)
        else:
            return start
        start = self._addresses[key] = self.next_address
        self.next_address += (size // ALIGNMENT + 1) * ALIGNMENT
        self._sizes[start] = size
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return start

    def address_of(self, tensor):
        offset = tensor.storage_offset() * tensor.element_size()
        return self.start_of(tensor.untyped_storage()) + offset

    def view_of_mapped(self, address, size):
        """Bytes that the driver maps, and that torch's allocator does not count."""
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty(size, dtype=torch.uint8, device="meta")
        storage = tensor.untyped_storage()
        self._addresses[storage._cdata] = address
        weakref.finalize(storage, self._free, storage._cdata)
        return tensor

    def holds(self, address, size=1):
        """Whether these bytes lie in one living allocation, or in pages that are mapped."""
        if address < FIRST_ADDRESS:
            return bool(self._driver.stubIsAccessible(address, size))
        if address in self._sizes:
            return size <= self._sizes[address]
        starts = list(self._sizes)
        start = starts[bisect.bisect(starts, address) - 1]
        return start <= address and address + size <= start + self._sizes[start]

    def _free(self, key):
        self.live_bytes -= self._sizes.pop(self._addresses.pop(key), 0)
