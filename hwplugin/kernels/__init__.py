"""Torch references and Triton kernels. Nothing here imports vLLM."""
