"""The memory and the time that a layout is expected to take."""
