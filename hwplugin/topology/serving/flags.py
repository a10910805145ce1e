"""Reads the words after `vllm serve` into flags, each under its own full name."""

import argparse
import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from hwplugin.errors import BadInputError
from hwplugin.topology.serving import vllm_flags
from hwplugin.topology.serving.spelling import respell

MAX_WORDS = 4096
LONGEST_NAME_SHOWN = 60
_UNSET = "None"  # as the value of a flag, to vLLM
_FLAG = re.compile(r"--?[A-Za-z]")
_VARIABLE = re.compile(r"\$\{?(?:[A-Z_]{1,40}|[@*])\}?")
_TYPOGRAPHIC_DASHES = ("\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}")


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...] = ()
    is_negated: bool = False  # a switch that was given by one of its opposites

    def words(self) -> list[str]:
        if self.is_negated:
            return [vllm_flags.opposites(self.name)[0]]
        if len(self.values) == 1 and is_flag(self.values[0]):
            return [f"{self.name}={self.values[0]}"]
        return [self.name, *self.values]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        without_value = re.sub(r"(?s)=.* could match", " could match", message)  # may be secret
        raise BadInputError(f"Bad {without_value}.", "Correct it, or leave it out.")


class _Collect(argparse.Action):
    """Keeps the flags in their order, in which the last of a repeated one counts."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[str] | None,
        option_string: str | None = None,
    ) -> None:
        name = self.option_strings[0]
        given = (values,) if isinstance(values, str) else tuple(values or ())
        if given == (_UNSET,) and name in vllm_flags.SINGLES:
            namespace.flags = [flag for flag in namespace.flags if flag.name != name]
        else:
            namespace.flags.append(Flag(name, given, option_string in vllm_flags.opposites(name)))


def whole_parser() -> argparse.ArgumentParser:
    """With all of vLLM's flags, since they decide together what an abbreviation means."""
    spellings: dict[str, list[str]] = {}
    for spelling, name in vllm_flags.SPELLINGS.items():
        spellings.setdefault(name, []).append(spelling)
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    for names, count in (
        (vllm_flags.SINGLES, None),
        (vllm_flags.LISTS, argparse.ONE_OR_MORE),
        (vllm_flags.OPTIONALS, argparse.OPTIONAL),
        (vllm_flags.SWITCHES + vllm_flags.ONE_WAY_SWITCHES, 0),
    ):
        for name in names:
            parser.add_argument(*spellings[name], nargs=count, action=_Collect)
    return parser


def read_flags(words: Sequence[str], may_name_model: bool = False) -> tuple[str, list[Flag]]:
    """The model, if a word outside the flags names one, and the flags."""
    if not words:
        return "", []
    if len(words) > MAX_WORDS:
        raise BadInputError(
            f"`vllm serve` is given more than {MAX_WORDS} words.", "Give one command line."
        )
    if "--" in words:
        raise BadInputError("`--` stands among the flags of `vllm serve`.", "Use it only once.")
    words = respell(words)
    found, others = whole_parser().parse_known_args(words, argparse.Namespace(flags=[]))
    for word in others:
        if is_flag(word):
            raise unknown_flag(name_of(word))
        if word.startswith(_TYPOGRAPHIC_DASHES):
            raise BadInputError(
                f"{name_of(word)[:LONGEST_NAME_SHOWN]} begins with a typographic dash.",
                "Type two plain hyphens in its place.",
            )
    has_room = may_name_model and not any(flag.name == "--model" for flag in found.flags)
    if strays := others[has_room:]:
        raise _stray_word(words, strays[0])
    return next(iter(others), ""), found.flags


def is_flag(word: str) -> bool:
    return bool(_FLAG.match(word))


def name_of(word: str) -> str:
    """Without its value or its dotted key, and with dashes for underscores."""
    return re.split(r"[=.\s]", word, maxsplit=1)[0].replace("_", "-")


def spellings_of(name: str) -> list[str]:
    """The full spellings that this may stand for. vLLM takes it if there is exactly one."""
    if name in vllm_flags.SPELLINGS:
        return [name]
    return [spelling for spelling in vllm_flags.SPELLINGS if spelling.startswith(name)]


def unknown_flag(name: str, other_flags: Iterable[str] = ()) -> BadInputError:
    """`other_flags` are those that were allowed beside vLLM's."""
    name = name[:LONGEST_NAME_SHOWN]
    if remedy := vllm_flags.RETIRED.get(name):
        return BadInputError(f"vLLM 0.35.0 no longer has the flag {name}.", remedy)
    close = difflib.get_close_matches(name, [*other_flags, *vllm_flags.SPELLINGS], n=1)
    remedy = f"Did you mean {close[0]}?" if close else "`vllm serve --help=all` lists vLLM's."
    return BadInputError(f"There is no flag {name}.", remedy)


def _stray_word(words: Sequence[str], stray: str) -> BadInputError:
    """Unless it is a variable, the word is not shown, since it could be a secret."""
    if _VARIABLE.fullmatch(stray):
        return BadInputError(
            f"The command has {stray}, which it does not set.", "Write it out, or remove it."
        )
    before = reversed(words[: len(words) - words[::-1].index(stray)])
    place = next((f"after {name_of(word)}" for word in before if is_flag(word)), "after the model")
    return BadInputError(
        f"A word {place} belongs to no flag of `vllm serve`.",
        "Name the model once, give a switch no value, and put a value with spaces in plain quotes.",
    )
