"""The rules that a layout must keep."""
