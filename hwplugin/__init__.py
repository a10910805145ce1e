"""vLLM's entry point. Importing this package loads neither torch nor vLLM."""


def register_platform() -> str | None:
    return None
