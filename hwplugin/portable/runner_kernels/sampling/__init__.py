"""Torch replacements for the Triton kernels of vLLM's sampler."""
