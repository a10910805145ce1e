"""vLLM-facing code that all backends share."""
