"""The planner as Python functions. The commands only parse their flags, call these and print."""
