"""Packing and merging the partial outputs of decode context parallelism (DCP)."""
