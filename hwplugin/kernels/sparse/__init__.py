"""Sparse MLA: the indexer, attention over its choice of tokens, and their references."""
