"""Torch replacements for the Triton kernels that make and verify draft tokens."""
