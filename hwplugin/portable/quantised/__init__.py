"""Quantised checkpoints, translated into plain tensors as they are read."""
