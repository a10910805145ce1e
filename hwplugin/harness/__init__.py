"""Runs risky work in other processes, for the diagnostics and the benchmarks."""
