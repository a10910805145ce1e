"""What is checked before the weights load, and before a request reaches the engine."""
