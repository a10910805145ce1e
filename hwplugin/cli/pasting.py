"""Lets a command take vLLM's flags beside its own, and a `vllm serve` line on stdin."""

import sys
from collections.abc import Mapping, Sequence

import typer
from typer.core import TyperCommand, TyperOption

from hwplugin.api.pasted import PASTED_TEXT, STDIN_WORD
from hwplugin.errors import BadInputError
from hwplugin.topology.files import STDIN, read_text
from hwplugin.topology.serving.command import command_in_words
from hwplugin.topology.serving.flags import is_flag, name_of, spellings_of, unknown_flag
from hwplugin.topology.serving.shell import MAX_TEXT_MIB


class ServeFlagsCommand(TyperCommand):
    """Its two arguments are a model, which may be empty, and words for `vllm serve`."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        takes_a_value = {
            name: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        return super().parse_args(ctx, _rearranged(args, takes_a_value))


def _rearranged(words: Sequence[str], takes_a_value: Mapping[str, bool]) -> list[str]:
    """The command's own options, and then `--`, the model and all that is vLLM's."""
    dashes = words.index("--") if "--" in words else len(words)
    own, others = _sorted(words[:dashes], takes_a_value)
    after = list(words[dashes + 1 :])
    model = ""
    if others and not is_flag(others[0]) and not command_in_words(others).is_whole:
        model = others.pop(0)
    is_a_line = bool(after) and not is_flag(after[0]) and STDIN_WORD not in others
    return [*own, "--", model, *(after + others if is_a_line else others + after)]


def _sorted(words: Sequence[str], takes_a_value: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    own: list[str] = []
    others: list[str] = []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        option = _own_option(name, takes_a_value) if is_flag(word) else None
        if option is None:
            others.append(word)
            continue
        own.append(option + equals + value)
        if takes_a_value[option] and not equals:
            if (following := next(remaining, None)) is None:
                raise BadInputError(f"{option} has no value.", "Give one, or leave it out.")
            own.append(following)
    return own, others


def _own_option(written: str, options: Mapping[str, bool]) -> str | None:
    """An option of ours wins by its full name. Abbreviations are vLLM's, and may lead to one."""
    name = name_of(written)
    is_dotted = "." in written
    if name in options and not is_dotted:
        return name
    meanings = spellings_of(name)
    if not meanings and name.startswith("--"):
        raise unknown_flag(name, options)
    is_ours = len(meanings) == 1 and meanings[0] in options and not is_dotted
    return meanings[0] if is_ours else None


def read_stdin() -> str:
    if sys.stdin is not None and sys.stdin.isatty():
        print("Paste a `vllm serve` command, and press Ctrl-D.", file=sys.stderr)
    return read_text(STDIN, PASTED_TEXT, MAX_TEXT_MIB)
