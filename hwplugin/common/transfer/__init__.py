"""KV transfer between a prefill and a decode engine, in one block format for all backends."""
