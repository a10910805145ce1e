"""Every call of a torch_npu operator, and the shapes that each one takes."""
