"""Gated DeltaNet layers, which keep a state of fixed size for each request in place of keys."""
