"""Finds the `vllm serve` command among pasted words, with the variables that are set for it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hwplugin.errors import BadInputError
from hwplugin.topology.serving import shell
from hwplugin.topology.serving.flags import is_flag

_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server")
_PROGRAM = re.compile(r"(?:.*[/$#])?vllm|vllm\.entrypoints\.cli\.main")  # a prompt may touch it
_IMAGE = re.compile(r"(?:\S*/)?vllm/vllm-openai(?:[:@]\S+)?")  # it starts `vllm serve` itself
_MENTION = re.compile(rf"vllm\s+serve\s|vllm/vllm-openai|{'|'.join(_SERVER_MODULES)}")


@dataclass(frozen=True)
class Command:
    words: Sequence[str]  # those after `vllm serve`
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    is_whole: bool = False  # or else only flags were given


def mentions_a_server(text: str) -> bool:
    return bool(_MENTION.search(text))


def command_in_words(words: Sequence[str]) -> Command:
    """What stands before it, such as a prompt, sudo or docker run, gives only its variables."""
    # A shell leaves these behind where a backslash was not the last thing on its line.
    words = [word.lstrip() if is_flag(word.lstrip()) else word for word in words]
    words = [word for word in words if word not in (" ", "\r", "\\")]
    start = _start_of_arguments(words)
    if start is None:
        return Command(words)
    before = [word.removeprefix("--env=") for word in words[:start]]
    return Command(words[start:], shell.assignments(before), is_whole=True)


def command_in_text(text: str, source: str) -> Command:
    exported: dict[str, str] = {}
    unexported: dict[str, str] = {}
    found = []
    commands = shell.commands(text)
    for words in commands:
        command = command_in_words(words)
        if command.is_whole:
            found.append(Command(command.words, {**exported, **command.environment}, True))
        elif "export" in words:
            unexported |= shell.assignments(words)
            names = (word.partition("=")[0] for word in words)
            exported |= {name: unexported.pop(name) for name in names if name in unexported}
        elif "unset" in words:
            exported = {name: value for name, value in exported.items() if name not in words}
            unexported = {name: value for name, value in unexported.items() if name not in words}
        elif all(map(shell.ASSIGNMENT.match, words)):
            # A variable that is already exported passes its new value on.
            for name, value in shell.assignments(words).items():
                (exported if name in exported else unexported)[name] = value
    if len(found) > 1:
        raise BadInputError(
            f"{source} holds {len(found)} `vllm serve` commands.", "Give one at a time."
        )
    if found:
        return found[0]
    if len(commands) == 1 and commands[0] and is_flag(commands[0][0]):
        return Command(commands[0], is_whole=True)
    raise BadInputError(
        f"{source} holds no `vllm serve` command in UTF-8 text, outside comments and quotes.",
        "Give such a command, or name a model.",
    )


def _start_of_arguments(words: Sequence[str]) -> int | None:
    if words and is_flag(words[0]):
        return None  # so `--served-model-name vllm serve` stays a flag with its values
    image = None
    for index, word in enumerate(words):
        if word in _SERVER_MODULES:
            return index + 1
        if word == "serve" and index and _PROGRAM.fullmatch(words[index - 1]):
            return index + 1
        if image is None and _IMAGE.fullmatch(word) and "run" in words:
            image = index + 1
    if image is not None and list(words[image : image + 1]) == ["serve"]:
        return image + 1  # with `--entrypoint vllm`
    return image
