"""Collectives, and the merges of decode context parallelism."""
