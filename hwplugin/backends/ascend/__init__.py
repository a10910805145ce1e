"""Ascend A2 and A3 NPUs: the portable layer, with stock torch_npu operators and HCCL."""
