"""Layers, routing and sampling that run on torch_npu's fused operators."""
