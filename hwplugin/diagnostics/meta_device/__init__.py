"""`hwplugin check --verify`: builds a model with vLLM's own code and no memory."""
