"""Judges the words that a plan passes on to `vllm serve`. No error here repeats a value."""

import re
from collections.abc import Sequence

from hwplugin.errors import BadInputError

SECRET_FLAGS = (("--api-key", "VLLM_API_KEY"), ("--hf-token", "HF_TOKEN"))
_SECRET_NAME = (
    r"(?:[\w-]*(?:api[-_]?key|access[-_]key|secret|secret[-_]key|passw(?:or)?d|authorization"
    r"|(?<!allow[-_])credentials?|private[-_]key|connection[-_]string"
    r"|(?:hf|auth|access|session|security|sas|github|api|bearer)[-_]token)|token)"
)
_CREDENTIAL = re.compile(
    rf"""://[^/\s]*@                                    # user:password@ in a URL
    | [?&](?:{_SECRET_NAME}|key|sig|[\w-]*signature)=   # a signed URL
    | "{_SECRET_NAME}"\s*:                              # a key in JSON
    | ^-[\w.-]*[-.]{_SECRET_NAME}\+?(?:=|$)             # an option, or a dotted key of one
    | \bhf_[a-z0-9]{{30}}                               # a Hugging Face token""",
    re.VERBOSE | re.IGNORECASE,
)
_KEY_FIELD = re.compile(r'"key"\s*:|^--[\w-]+\.key(?:=|$)')
_NODE_FLAGS = (
    "--nnodes --node-rank --master-addr --master-port --device-ids --headless "
    "--headless-client-handshake-address --distributed-executor-backend "
    "--data-parallel-address --data-parallel-backend --data-parallel-external-lb "
    "--data-parallel-hybrid-lb --data-parallel-multi-port-external-lb --data-parallel-rank "
    "--data-parallel-rpc-port --data-parallel-size-local --data-parallel-start-rank "
    "--data-parallel-supervisor-port"
)
_PORT_FLAGS = "--port --uds --grpc --grpc-port"
# These say where the ranks run and listen, which a plan decides for itself.
PLACING_FLAGS = (*_NODE_FLAGS.split(), *_PORT_FLAGS.split())
_PLANNED_FLAGS = (
    (
        "Choose the layout with the options of `hwplugin plan`, before the `--`.",
        "--tensor-parallel-size --pipeline-parallel-size --data-parallel-size "
        "--decode-context-parallel-size --prefill-context-parallel-size --enable-elastic-ep "
        "--enable-expert-parallel --no-enable-expert-parallel --disable-expert-parallel "
        "--enable-eplb --no-enable-eplb --disable-eplb",
    ),
    (
        "Leave it out: nodes, devices and rendezvous follow from the plan. "
        "For Ray, use `hwplugin export --format ray`.",
        _NODE_FLAGS,
    ),
    (
        "Each replica serves HTTP on a port of its own. Give the first to `hwplugin plan --port`.",
        _PORT_FLAGS,
    ),
    ("Name the model once, as the argument of `hwplugin plan`.", "--model"),
    ("Write the file's options out after the `--`, so that they can be checked.", "--config"),
)
# argparse abbreviates these too, and lets a one-letter option touch its value.
_PLANNED_SHORT_FLAG = re.compile(r"-(tp?|pp|pcp?|dcp|dp[a-z]?|ep?|[nr]\d*)")


def is_credential(word: str) -> bool:
    """Whether this word of a command line holds a secret, or is the flag before one."""
    return bool(_CREDENTIAL.search(word))


def refuse_secrets(model: str, words: Sequence[str]) -> None:
    for flag, variable in SECRET_FLAGS:
        if option_value(words, flag) is not None:
            raise BadInputError(
                f"{flag} would put a secret in the plan.",
                f"Leave it out, and set {variable} where the plan is launched.",
            )
    if option_value(words, "--watermark-config") is not None and any(map(_KEY_FIELD.search, words)):
        raise BadInputError(
            "The key of --watermark-config would put a secret in the plan.", "Give its key_file."
        )
    for position, word in enumerate((model, *words)):
        if is_credential(word):
            place = f"Argument {position} for `vllm serve`" if position else "The model's name"
            raise BadInputError(
                f"{place} holds a credential, and a plan holds no secret.",
                "Pass it in the environment where the plan is launched, such as in HF_TOKEN, "
                "AWS_SECRET_ACCESS_KEY or OTEL_EXPORTER_OTLP_HEADERS.",
            )


def refuse_planned_options(words: Sequence[str]) -> None:
    if "--" in words or (words and not words[0].startswith("-")):
        raise BadInputError(
            "The arguments for `vllm serve` must be options.",
            "Start them with one such as --dtype, and use `--` only once.",
        )
    planned = [(flag, remedy) for remedy, flags in _PLANNED_FLAGS for flag in flags.split()]
    for name in map(_option_name, words):
        remedies = [remedy for flag, remedy in planned if _spells(name, flag)]
        if _PLANNED_SHORT_FLAG.fullmatch(name):
            remedies = ["Choose the layout and the nodes with the options of `hwplugin plan`."]
        if remedies:
            raise BadInputError(f"A plan cannot pass {name} on to `vllm serve`.", remedies[0])


def option_value(words: Sequence[str], flag: str) -> str | None:
    """The last value given to `flag`, in any spelling. None where the option is absent."""
    value = None
    for word, following in zip(words, (*words[1:], ""), strict=False):
        if _spells(_option_name(word), flag):
            value = word.partition("=")[2] if "=" in word else following
    return value


def _option_name(word: str) -> str:
    return re.split(r"[=.\s]", word, maxsplit=1)[0].replace("_", "-") if word[:1] == "-" else ""


def _spells(name: str, flag: str) -> bool:
    return len(name) > len("--") and flag.startswith(name)
