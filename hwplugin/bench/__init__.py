"""Benchmarks. The kernel ones need only torch and Triton."""
