"""The faster paths. Each is tried on the model's own layers, against the simpler one."""
