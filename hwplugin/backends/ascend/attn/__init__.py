"""Grouped-query and sparse attention on Ascend, and the layout of their caches."""
