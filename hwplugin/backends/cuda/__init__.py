"""NVIDIA GPUs: vLLM's CUDA classes, changed only where we improve on them."""
