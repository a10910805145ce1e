"""Turns a question that holds a pasted `vllm serve` line into a plain one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from hwplugin.api.question import MAX_DEVICES_PER_NODE, Line, Question
from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.launch.plan import MAX_PORT
from hwplugin.topology.files import read_text
from hwplugin.topology.serving import config_file
from hwplugin.topology.serving.arguments import PLACING_FLAGS
from hwplugin.topology.serving.command import (
    Command,
    command_in_text,
    command_in_words,
    mentions_a_server,
)
from hwplugin.topology.serving.flags import Flag, is_flag, read_flags
from hwplugin.topology.serving.layout import MAX_DEVICES
from hwplugin.topology.serving.shell import MAX_TEXT_MIB

STDIN_WORD = "-"
SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".txt")
PASTED_TEXT = "a file with a `vllm serve` command"
# vLLM's flags for the layout, and the fields of a question that they fill.
_SIZES = MappingProxyType(
    {
        "--tensor-parallel-size": "tp",
        "--pipeline-parallel-size": "pp",
        "--data-parallel-size": "dp",
        "--decode-context-parallel-size": "dcp",
    }
)
_SWITCHES = MappingProxyType({"--enable-expert-parallel": "ep", "--enable-eplb": "eplb"})
_FIELDS = MappingProxyType({**_SIZES, **_SWITCHES})
_PCP, _ELASTIC = "--prefill-context-parallel-size", "--enable-elastic-ep"
_TAKEN = (*_FIELDS, _PCP, _ELASTIC, "--model", "--config", "--port", "--nnodes")

Flags = Mapping[str, Flag]  # the last of each name


def with_line(
    question: Question, read_stdin: Callable[[], str] | None = None, seeks_cluster: bool = False
) -> Question:
    """With the model and the layout in their own fields, and only other flags in `arguments`.

    The question's own fields win over a whole line and over a --config file, so that one line can
    be tried in several ways. Flags that merely follow the question count as later repeats.
    With `seeks_cluster`, the devices that the line makes visible say nothing about the nodes.
    """
    model, command = _command(question, read_stdin)
    named, typed = read_flags(command.words, may_name_model=command.is_whole or not model)
    if model and not command.is_whole and any(flag.name == "--model" for flag in typed):
        raise BadInputError("The model is named twice.", "Leave out --model.")
    flags = _unless_given(question, _configured(typed))
    flags += _unless_given(question, typed) if command.is_whole else typed
    last = {flag.name: flag for flag in flags}

    model = model or named or _value(last, "--model")
    if not model and read_stdin and not command.is_whole and "--config" not in last:
        return with_line(replace(question, model=STDIN_WORD), read_stdin, seeks_cluster)
    if not model:
        raise BadInputError(
            "No model is named.", "Name a hub id, a model folder or a config.json before the flags."
        )
    _refuse_unplanned(last)
    kept = (flag for flag in flags if flag.name not in (*_TAKEN, *PLACING_FLAGS))
    line = Line(
        environment=command.environment,
        port=_count(last, "--port", most=MAX_PORT, is_needed=False),
        left_out=tuple(name for name in last if name in PLACING_FLAGS and name not in _TAKEN),
    )
    arguments = [word for flag in kept for word in flag.words()]
    question = replace(question, model=model, arguments=arguments, line=line)
    question = _with_span(_with_layout(question, last), last)
    return question if seeks_cluster else _with_visible_devices(question, last)


def _command(question: Question, read_stdin: Callable[[], str] | None) -> tuple[str, Command]:
    """The model that was named apart from the command, if any, and the command."""
    model = str(question.model)
    words = question.passed_on()
    if not model and words and not is_flag(words[0]) and not command_in_words(words).is_whole:
        model, *words = words
    if read_stdin and model == STDIN_WORD:
        model, pasted = "", command_in_text(read_stdin(), "The standard input")
    elif read_stdin and words[:1] == [STDIN_WORD]:
        words, pasted = words[1:], command_in_text(read_stdin(), "The standard input")
    elif mentions_a_server(model):
        model, pasted = "", command_in_text(model, "The line")
    elif model.endswith(SCRIPT_SUFFIXES):
        text = read_text(Path(model), PASTED_TEXT, MAX_TEXT_MIB)
        model, pasted = "", command_in_text(text, model)
    elif model.endswith(config_file.SUFFIXES):
        return "", Command(["--config", model, *words])
    elif words and not is_flag(words[0]) and mentions_a_server(words[0]) and " " in words[0]:
        words, pasted = words[1:], command_in_text(words[0], "The line")
    else:
        return model, command_in_words(words)
    return model, replace(pasted, words=[*pasted.words, *words])


def _configured(typed: Sequence[Flag]) -> list[Flag]:
    paths = [Path(flag.values[0]) for flag in typed if flag.name == "--config"]
    if len(paths) > 1:
        raise BadInputError("vLLM takes only one --config.", "Merge the files.")
    if not paths:
        return []
    words = config_file.config_words(paths[0])
    try:
        return read_flags(words)[1]
    except BadInputError as error:
        raise BadInputError(f"In {paths[0]}: {error.cause}", error.remedy) from None


def _unless_given(question: Question, flags: Sequence[Flag]) -> list[Flag]:
    own = set(question.own_arguments())
    own |= {name for name, field in _FIELDS.items() if getattr(question, field)}
    if question.ep is False:
        own.add("--enable-expert-parallel")
    return [flag for flag in flags if flag.name not in own]


def _refuse_unplanned(last: Flags) -> None:
    if (_count(last, _PCP) or 1) > 1:
        raise BadInputError(
            "A plan cannot pass -pcp on to `vllm serve`.",
            "Leave it out, since prefill context parallelism cannot be planned.",
        )
    if _ELASTIC in last and not last[_ELASTIC].is_negated:
        raise BadInputError(
            "Elastic expert parallelism cannot be planned.", f"Leave out {_ELASTIC}."
        )


def _with_layout(question: Question, last: Flags) -> Question:
    sizes = {field: _count(last, name) for name, field in _SIZES.items() if name in last}
    switches = {
        field: not last[name].is_negated for name, field in _SWITCHES.items() if name in last
    }
    return replace(question, **sizes, **switches)  # type: ignore[arg-type]  # it checks them


def _with_span(question: Question, last: Flags) -> Question:
    """As the line spreads its ranks, unless the question says otherwise."""
    span = _count(last, "--nnodes")
    local = _count(last, "--data-parallel-size-local", is_needed=False)
    if not span and local and question.dp and question.dp % local == 0:
        span = question.dp // local
    if span and not question.nodes_per_replica:
        # With no -pp, vLLM has one stage, where --nodes-per-replica would put one on each node.
        return replace(question, nodes_per_replica=span, pp=question.pp or 1)
    return question


def _with_visible_devices(question: Question, last: Flags) -> Question:
    visible = _visible_devices(question.line.environment)
    if not visible or question.devices_per_node or question.topology:
        return question
    may_spread = question.nodes_per_replica or last.keys() & set(PLACING_FLAGS) - set(_TAKEN)
    nodes = question.nodes or (None if may_spread else 1)
    return replace(question, devices_per_node=visible, nodes=nodes)


def _visible_devices(environment: Mapping[str, str]) -> int:
    """0 where the line does not say. The planner's own shell is not the server's."""
    variables = (record.vendor.devices for record in RECORDS.values())
    lists = [environment.get(variable.name, "") for variable in variables if variable]
    counts = (len(text.strip(",").split(",")) for text in lists if text and "$" not in text)
    return min(next(counts, 0), MAX_DEVICES_PER_NODE)


def _value(last: Flags, name: str) -> str:
    return last[name].values[0] if name in last else ""


def _count(last: Flags, name: str, most: int = MAX_DEVICES, is_needed: bool = True) -> int | None:
    """A value that the verdict does not need may be anything, such as $PORT."""
    text = _value(last, name).strip()
    if text.isdecimal() and len(text) <= len(str(most)) and 1 <= int(text) <= most:
        return int(text)
    if name in last and is_needed:
        raise BadInputError(f"{name} is {text!r:.60}.", f"Give a whole number from 1 to {most}.")
    return None


def not_saved(question: Question) -> list[str]:
    """A sentence for each part of the pasted line that a saved plan lacks."""
    line = question.line
    ours = {record.vendor.devices.name for record in RECORDS.values() if record.vendor.devices}
    sentences = []
    if names := [name for name in line.environment if name not in ours]:
        sentences.append(f"A plan holds no variables. Set {', '.join(names)} where it is launched.")
    if replaced := [*line.left_out, *(name for name in line.environment if name in ours)]:
        sentences.append(f"A plan places the ranks itself, and leaves out {', '.join(replaced)}.")
    return sentences
