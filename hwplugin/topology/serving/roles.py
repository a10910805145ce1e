"""The two jobs between which a deployment can divide its replicas."""

from enum import StrEnum


class Role(StrEnum):
    PREFILL = "prefill"  # reads the prompt, and hands its cache over
    DECODE = "decode"  # takes that cache, and writes the answer
