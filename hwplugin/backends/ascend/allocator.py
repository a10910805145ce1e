"""The default of torch_npu's allocator, which reads its settings once."""

from hwplugin import envs

EXPANDABLE = "expandable_segments"
# torch_npu refuses each of the others together with expandable segments.
SETTLED_BY = (EXPANDABLE, "max_split_size_mb", "garbage_collection_threshold")


def prefer_expandable_segments() -> None:
    """Steps of changing sizes would otherwise fragment the memory that the cache leaves."""
    settings = envs.PYTORCH_NPU_ALLOC_CONF.get()
    if envs.PYTORCH_ALLOC_CONF.is_set or any(name in settings for name in SETTLED_BY):
        return
    parts = (settings.rstrip(","), f"{EXPANDABLE}:True")
    envs.PYTORCH_NPU_ALLOC_CONF.set(",".join(filter(None, parts)))
