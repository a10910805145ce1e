"""Attention and its cache operators in plain torch."""
