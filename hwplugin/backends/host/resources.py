"""How much of the machine's cores and memory a host worker takes."""

import ctypes
import threading

import psutil
import torch
from vllm.config import VllmConfig
from vllm.utils.cpu_resource_utils import get_available_memory
from vllm.utils.mem_constants import GiB_bytes, MiB_bytes
from vllm.utils.torch_utils import available_cpu_count

from hwplugin import envs
from hwplugin.errors import BadInputError
from hwplugin.hardware.host import HOST_CACHE_SHARE_OF_FREE_MEMORY, HOST_MAX_CACHE_BYTES

LARGEST_REUSED_BYTES = 32 * MiB_bytes  # the most that glibc allows
MAX_IDLE_HEAP_BYTES = 256 * MiB_bytes
MAX_CACHED_KERNELS = 128
# Longer than a client takes to send its next request, which would have to fault the pages in again.
IDLE_SECONDS = 2.0
# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Have malloc reuse activations' memory. Otherwise each layer faults its pages in anew."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, MAX_IDLE_HEAP_BYTES)


def release_freed_memory() -> None:
    """malloc by itself returns only the top of its heap, and mixed traffic leaves holes below."""
    ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


class IdleRelease:
    """Gives freed memory back once a worker has had no request for a while, outside any step."""

    def __init__(self, seconds: float = IDLE_SECONDS) -> None:
        self._seconds = seconds
        self._timer: threading.Timer | None = None

    def after_step(self, is_idle: bool) -> None:
        if is_idle and self._timer is None:
            self._timer = threading.Timer(self._seconds, release_freed_memory)
            self._timer.daemon = True
            self._timer.start()

    def before_step(self, has_tokens: bool) -> None:
        if has_tokens and self._timer is not None:
            self._timer.cancel()
            self._timer = None


def limit_cached_kernels() -> None:
    """Call before the first matmul, when both caches read their size.

    oneDNN builds a kernel of about 0.5 MiB for each layer shape and number of rows, and by default
    keeps 1,024. Under mixed traffic that looks like a leak, and building one again is cheap.
    """
    for capacity in (envs.ONEDNN_PRIMITIVE_CACHE_CAPACITY, envs.LRU_CACHE_CAPACITY):
        capacity.set(capacity.get() or str(MAX_CACHED_KERNELS))


def workers_on_this_machine(vllm_config: VllmConfig) -> int:
    parallel = vllm_config.parallel_config
    if parallel.use_ray and parallel.assigned_physical_gpu_ids:
        return len(parallel.assigned_physical_gpu_ids)
    return parallel.local_world_size * max(1, parallel.data_parallel_size_local)


def compute_threads(workers: int) -> int:
    """Call before vLLM lowers torch's thread count, which starts out at OMP_NUM_THREADS."""
    cores = min(available_cpu_count(), psutil.cpu_count(logical=False) or 1)
    return envs.HOST_THREADS.get() or max(1, min(torch.get_num_threads(), cores // workers))


def refuse_cache_beyond_memory(vllm_config: VllmConfig) -> None:
    """For any process. It counts all memory, since the config is checked again once it is used."""
    requested = vllm_config.cache_config.kv_cache_memory_bytes
    # Ray's workers may be on other machines.
    if requested is not None and not vllm_config.parallel_config.use_ray:
        total = psutil.virtual_memory().total
        _require_room(requested, workers_on_this_machine(vllm_config), total, "is installed")


def cache_bytes(requested: int | None, workers: int, is_buffered: bool = False) -> int:
    """One worker's KV cache. By default, all of a machine's workers share one modest budget."""
    free = get_available_memory()
    if requested is None:
        copies = 2 if is_buffered else 1  # KV transfer keeps a second one
        budget = min(HOST_MAX_CACHE_BYTES, int(free * HOST_CACHE_SHARE_OF_FREE_MEMORY / copies))
        return budget // workers
    _require_room(requested, workers, free, "is free")
    return requested


def _require_room(requested: int, workers: int, room: int, state: str) -> None:
    if requested * workers > room:
        raise BadInputError(
            f"--kv-cache-memory-bytes asks for {requested / GiB_bytes:.1f} GiB in each of "
            f"{workers} worker(s), but {room / GiB_bytes:.1f} GiB of memory {state}.",
            "Lower it, or leave it out.",
        )
