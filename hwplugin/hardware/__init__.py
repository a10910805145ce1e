"""One record for each backend and each chip. Shared code reads these, and never tests a name."""
