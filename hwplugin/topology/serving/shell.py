"""Splits pasted shell text into the words of its commands. Nothing in it is ever run."""

import re
import shlex
from collections.abc import Iterator, Mapping

from hwplugin.errors import BadInputError

MAX_TEXT_MIB = 1
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+\""""
_SUBSTITUTION = r"\$\([^()]*+\)"
# shlex alone would take a # inside a word for a comment, and cannot tell a quoted ; from another.
_TOKEN = re.compile(
    rf"""(?P<gap> [^\S\n]++ | \\[^\S\n]*+(?:\#[^\n]*+)?(?:\n(?:[ \t]*+>[ ])?|\Z) | \\[ \t]
                | \#[^\n]*+ | `\#[^`\n]*+` | ` )
      | (?P<newline> \n(?:[ \t]*+>[ ])? )
      | (?P<placeholder> <[\w./-]++> )
      | (?P<redirection> (?:\d|&)?(?:>>?|<)&? )
      | (?P<end> [;&|] )
      | (?P<word> (?: {_SUBSTITUTION} | [^\s'"\\;&|<>`] | \\\S | \\[ ](?![\s-]) | {_QUOTED} )++ )
    """,
    re.VERBOSE | re.DOTALL,
)
_PART = re.compile(rf"""{_QUOTED}|\\.|[^'"\\]+""", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^{}$]*+))?\})")
_IN_DOUBLE_QUOTES = re.compile(rf"""\\([$`"\\\n])|{_VARIABLE.pattern}""")


def commands(text: str) -> list[list[str]]:
    """A variable is filled in if the text sets it or gives a default. Others stay as written."""
    variables: dict[str, str] = {}
    found = []
    room = MAX_TEXT_MIB << 20
    for raw_words in _raw_commands(text.replace("\r\n", "\n").replace("\r", "\n")):
        words = []
        for raw in raw_words:
            # Counted before it is filled in, since one word can double a variable many times.
            named = (match[1] or match[2] for match in _VARIABLE.finditer(raw))
            room -= len(raw) + sum(len(variables.get(name, "")) for name in named)
            if room < 0:
                raise BadInputError(
                    f"The pasted text stands for more than {MAX_TEXT_MIB} MiB.",
                    "Paste the `vllm serve` command alone.",
                )
            words += _unquoted(raw, variables)
        if all(word == "export" or word == "$" or ASSIGNMENT.match(word) for word in words):
            variables |= assignments(words)
        found.append(words)
    return found


def assignments(words: list[str]) -> dict[str, str]:
    return {match[1]: match[2] for match in map(ASSIGNMENT.match, words) if match}


def _raw_commands(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    previous = None
    for kind, token in _tokens(text):
        # No command begins with a dash, so such a line goes on from one that lost its backslash.
        starts_anew = previous == "newline" and kind != "newline" and not token.startswith("-")
        if words and (kind == "end" or starts_anew):
            yield words
            words = []
        if kind in ("word", "placeholder") and previous != "redirection":
            words.append(token)
        previous = kind
    if words:
        yield words


def _tokens(text: str) -> Iterator[tuple[str | None, str]]:
    text = f"\n{text}"  # so that the first line may have a mark of quotation too
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None:
            line = text.count("\n", 0, position)
            raise BadInputError(
                f"A quote in line {line} of the pasted text is never closed.",
                "Paste the whole command, and no prose around it.",
            )
        position = match.end()
        if match.lastgroup != "gap":
            yield match.lastgroup, match[0]


def _unquoted(raw: str, variables: Mapping[str, str]) -> list[str]:
    def value(name: str, default: str | None, written: str) -> str:
        if default is None:
            return variables.get(name, written)
        return variables.get(name) or default

    def bare(match: re.Match[str]) -> str:
        return value(match[1] or match[2], match[3], match[0])

    def quoted(match: re.Match[str]) -> str:
        return match[1].strip("\n") if match[1] else value(match[2] or match[3], match[4], match[0])

    if whole := _VARIABLE.fullmatch(raw):
        return bare(whole).split()
    parts = []
    for part in _PART.findall(raw):
        if part.startswith('"'):
            parts.append(_IN_DOUBLE_QUOTES.sub(quoted, part[1:-1]))
        elif part.startswith(("'", "\\")):
            parts += shlex.split(part)
        else:
            parts.append(_VARIABLE.sub(bare, part))
    return ["".join(parts)]
