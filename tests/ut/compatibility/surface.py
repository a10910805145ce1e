"""Finds what a release offered that the package no longer does.

`released.json` has each module of commit 5760e99, with its constants and the parameters of its
public functions, classes and methods. It is a record, and is never generated again.
"""

import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
Parameter = inspect.Parameter


def parameters(member):
    """As Python spells them, with `=` for any default. None where there is no signature."""
    member = getattr(member, "fn", member)  # a Triton kernel
    if inspect.isclass(member) and not _has_our_constructor(member):
        return None
    try:
        found = list(inspect.signature(member).parameters.values())
    except (TypeError, ValueError):  # a property
        return None
    words = [str(one.replace(annotation=one.empty, default=one.empty)) for one in found]
    words = [
        word + "=" * (one.default is not one.empty) for word, one in zip(words, found, strict=True)
    ]
    kinds = [one.kind for one in found]
    if Parameter.KEYWORD_ONLY in kinds and Parameter.VAR_POSITIONAL not in kinds:
        words.insert(kinds.index(Parameter.KEYWORD_ONLY), "*")
    return " ".join(words)


def _has_our_constructor(cls):
    return hasattr(cls, "model_fields") or any(
        base.__module__.startswith("hwplugin") and {"__init__", "__new__"} & vars(base).keys()
        for base in cls.__mro__
    )


def accepts_every_call_of(now, then):
    """Whether a function with the parameters `now` takes any call that one with `then` took."""
    new, old = now.split(), then.split()
    by_position = [
        [word.rstrip("=") for word in words[: _first_star(words)]] for words in (new, old)
    ]
    keeps_order = by_position[0][: len(by_position[1])] == by_position[1]
    keeps_all = all(word in new or f"{word}=" in new for word in old if word != "*")
    asks_no_more = all(word in old or word[0] == "*" or word[-1] == "=" for word in new)
    return keeps_order and keeps_all and asks_no_more


def _first_star(words):
    return next((place for place, word in enumerate(words) if word[0] == "*"), len(words))


def losses(modules):
    for path in modules:
        try:
            module = importlib.import_module(path)
        except ImportError as error:
            yield f"{path} cannot be imported: {error}"
            continue
        if sys.modules[module.__name__] is not module or module.__spec__.name != module.__name__:
            yield f"{path} is a copy of {module.__name__}"
        for name, then in RELEASED[path].items():
            try:
                member = pkgutil.resolve_name(f"{path}:{name}")
            except AttributeError:
                yield f"{path}:{name} is gone"
                continue
            if then is None:
                continue
            now = parameters(member)
            if now is None or not accepts_every_call_of(now, then):
                yield f"{path}:{name} took ({then}), and takes ({now})"


if __name__ == "__main__":
    print(json.dumps(list(losses(sys.argv[1:] or RELEASED))))
