"""Whole `vllm serve` lines, scripts and --config files, as people paste and save them."""

import io
import json
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwplugin import check
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import load_plan
from hwplugin.topology.serving.command import command_in_text
from hwplugin.topology.serving.flags import read_flags
from tests.ut.topology.configs import DENSE, MOE

H200 = ("--device", "h200", "--json")
WORDS = ["m", "-tp", "2", "--hf-overrides", '{"a": "b#c; d"}']
FLAGS = """-tp 2 --hf-overrides '{"a": "b#c; d"}'"""
BROKEN = FLAGS.replace(" --", " \\\n  --")
PASTES = {
    "plain": f"A=1 vllm serve m {FLAGS}",
    "continued": f"A=1 \\\nvllm serve m \\\n  {BROKEN}\n",
    "CRLF": f"A=1 vllm serve m \\\n  {BROKEN}\n".replace("\n", "\r\n"),
    "spaces after backslashes": f"A=1 vllm serve m {BROKEN}".replace("\\\n", "\\  \n"),
    "backslash touches a word": f"A=1 vllm serve m {BROKEN}".replace(" \\\n", "\\\n"),
    "backslashes lost": f"A=1 vllm serve m\n{BROKEN}".replace("\\", ""),
    "flattened": f"A=1 vllm serve m \\ {BROKEN}".replace("\n", ""),
    "comments": f"# it's ours\nA=1 vllm serve m \\ # why\n # -pp 4 \\\n {FLAGS} # -pp 2",
    "prompts": f"(env) me@box:~$ A=1 vllm serve m \\\n> {FLAGS}",
    "quoted mail": f"> $ export A=1\n> $ vllm serve m \\\n> {FLAGS}",
    "fenced": f"```bash\nA=1 vllm serve m {FLAGS}\n```",
    "non-breaking spaces": f"A=1\xa0vllm serve\xa0m {FLAGS}",
    "redirected": f"nohup env A=1 /opt/bin/vllm serve m {FLAGS} >log 2>&1 | tee x &",
    "script": '#!/bin/sh\nM=m\nexport A=1 B=2\nunset B\ncd x && vllm serve "$M" -tp ${T:-2} '
    '--hf-overrides "{\\"a\\": \\"b#c; d\\"}"\necho done',
    "exported later": f"A=1\nB=2\nexport A\nvllm serve m {FLAGS}",
    "set again": f"export A=0\nA=1\nvllm serve m {FLAGS}",
    "entrypoint": f"docker run -e A=1 --entrypoint vllm vllm/vllm-openai serve m {FLAGS}",
    "module": f"A=1 python3 -m vllm.entrypoints.openai.api_server m {FLAGS}",
    "docker": f"docker run --gpus all -e A=1 -p 80:80 vllm/vllm-openai:latest m {FLAGS}",
}


@pytest.fixture
def ask(hwplugin, save, monkeypatch):
    """In a folder that holds the model, which is therefore called `.`."""
    monkeypatch.chdir(save(MOE))

    def run(*words, stdin=b"", command="check"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status, out, error = hwplugin(command, *words)
        return status, json.loads(out or "{}"), error

    return run


@pytest.mark.parametrize("paste", PASTES)
def test_the_way_of_pasting_changes_nothing(paste):
    command = command_in_text(PASTES[paste], "It")
    assert (command.words, command.environment) == (WORDS, {"A": "1"})


def test_nothing_in_a_line_is_run(ask, tmp_path):
    line = b"touch a; X=$(touch b) vllm serve . --chat-template $(touch c) >d && touch e"
    assert ask(*H200, stdin=line)[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_every_way_in_gives_the_same_verdict(ask, save):
    clean = ask(".", *H200, "-tp", 4, "-ep", "--gpu-memory-utilization", "0.5")
    assert (clean[1]["tp"], clean[1]["ep"]) == (4, True)
    assert clean != ask(".", *H200, "-tp", 4, "-ep")
    flags = "--port 1 --tensor_parallel_size=8 -tp 4 --enable-expert-par --gpu-memory-util 0.5 -O3"
    line = f"vllm serve . {flags}"
    save(line.encode(), "serve.sh")
    yaml = "model: .\r\ntensor_parallel_size: 4 # four\r\nenable-expert-parallel: true\r\n"
    yaml += "gpu-memory-utilization: .5\r\nenforce-eager: false\r\nmax-model-len: null\r\n"
    save(yaml.encode("utf-8-sig"), "serve.yaml")
    for words in (
        ("--", *line.split()),
        ("--", line),
        line.split(),
        (line,),
        (".", *flags.split()),
        (*flags.split(), "."),
        (".", "--", *flags.split()),
        (".", "--", "vllm", "serve", "/elsewhere", *flags.split()),
        ("--", "vllm", "serve", *flags.split(), "--model", "."),
        ("serve.sh",),
        ("serve.yaml",),
        ("--config", "serve.yaml"),
        ("--", "vllm", "serve", "--config", "serve.yaml"),
    ):
        assert ask(*H200, *words) == clean, words
    for words in ((), ("-",), (".", "-")):
        assert ask(*H200, *words, stdin=line.encode("utf-8-sig")) == clean, words
    assert check(line, "h200").to_dict() == clean[1]


def test_own_options_win_over_a_line_and_a_line_over_its_file(ask, save):
    save(b"tensor-parallel-size: 8\npipeline-parallel-size: 2\nmax-model-len: 1024", "a.yaml")
    line = b"vllm serve . -tp 4 --config a.yaml -ep"
    report = ask(*H200, stdin=line)[1]
    assert [report[key] for key in ("tp", "pp", "ep", "max_model_len")] == [4, 2, True, 1024]
    own = ("-tp", 2, "--no-enable-expert-parallel", "--max-model-len", 2048)
    report = ask(*H200, *own, stdin=line)[1]
    assert [report[key] for key in ("tp", "pp", "ep", "max_model_len")] == [2, 2, False, 2048]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("vllm serve . -tp 4 --nnodes 2 --node-rank 1 --headless", (True, 1, 2)),
        ("vllm serve . -dp 4 -dpl 2 -ep", (True, 1, 2)),
        ("CUDA_VISIBLE_DEVICES=0,1 vllm serve . -tp 2", (True, 1, 1)),
        ("CUDA_VISIBLE_DEVICES=0,1 vllm serve . -tp 4", (False, 1, 2)),
    ],
)
def test_a_line_says_where_its_ranks_are(ask, line, expected):
    report = ask(*H200, stdin=line.encode())[1]
    assert (report["valid"], report["pp"], report["nodes_per_replica"]) == expected


def test_a_line_is_saved_without_what_the_plan_decides(ask, tmp_path):
    line = b"HF_TOKEN=hunter2 vllm serve . -tp 2 --port 9000 --master-port 1 --served-model-n a b"
    status, _, error = ask(*H200, "--output", "p.json", stdin=line, command="plan")
    plan = load_plan(tmp_path / "p.json")
    assert (status, plan.layout.tp, plan.port) == (0, 2, 9000)
    assert plan.serve_arguments == ("--served-model-name", "a", "b")
    assert "Set HF_TOKEN where" in error
    assert "leaves out --master-port" in error
    assert "hunter2" not in error + plan.text()


def test_a_flag_that_is_not_counted_gets_a_note(ask):
    assert "--num-gpu-blocks-override" in ask(".", *H200, "--num-gpu-blocks", 9)[1]["notes"][0]


def test_an_override_of_a_part_that_the_model_lacks_gets_a_note(save):
    words = ["--hf-overrides.text_config.rope_theta", "1"]
    assert "no text_config" in check(save(DENSE), "h200", arguments=words).notes[0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--gpu-memory-utilisation 0.5", "Did you mean --gpu-memory-utilization?"),
        ("-- --tensor-paralel-size=hunter2", "Did you mean --tensor-parallel-size?"),
        ("--nodez 2", "Did you mean --nodes?"),
        ("--swap-space 4", "no longer has the flag --swap-space"),
        ("--api=hunter2", "ambiguous option: --api could"),
        ("--enforce-eager hunter2", "A word after --enforce-eager"),
        ("\N{EN DASH}port 1", "typographic dash"),
        ("-- -tp 0", "whole number from 1"),
        ("--enable-elastic-ep", "cannot be planned"),
        ("--model other", "named twice"),
        ("--config a.yaml --config b.yaml", "only one --config"),
        ("--config absent.yaml", "Cannot read"),
        ("--config config.json", "End its name in .yaml"),
        ("--nodes", "has no value"),
        ("--seed 1 " * 2049, "more than 4096 words"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_flag_is_named_without_its_value(ask, words, cause):
    status, _, error = ask(".", *H200, *words.split())
    assert status == 2
    assert cause in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "no `vllm serve` command"),
        ("vllm serve .".encode("utf-16"), "in UTF-8"),
        (b"vllm serve .\nvllm serve .", "2 `vllm serve` commands"),
        (b"\nvllm serve . -sc '{", "quote in line 2"),
        (b"vllm serve -tp 2", "No model is named"),
        (b"vllm serve . $EXTRA", "has $EXTRA, which it does not set"),
        (b"vllm serve . -tp $TP", "is '$TP'"),
        (b"A=x\n" + b"A=$A$A\n" * 64, "more than 1 MiB"),
        (b" " * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_with_its_cause(ask, text, cause):
    status, _, error = ask(*H200, stdin=text)
    assert status == 2
    assert cause in error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no flags"),
        ("seed: 1\n\tapi-key: hunter2", "not valid YAML at line 2"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("max-model-length: 1", "Did you mean --max-model-len?"),
        ("hf-overrides: {a: 2024-01-01}", "Put it in quotes"),
        ("seed: &a [*a]", "more than 32 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)),
            "100,000",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_file_is_refused_with_its_cause(ask, save, text, cause):
    save(text.encode(), "a.yaml")
    status, _, error = ask(".", *H200, "--config", "a.yaml")
    assert status == 2
    assert cause in error
    assert "hunter2" not in error


@pytest.mark.parametrize("piece", ["$(", "${a", "\\ ", "<a", "`#", " ", "a=", "x/"])
def test_repetitive_text_is_refused_quickly(piece):
    start = time.process_time()
    with pytest.raises(BadInputError):
        command_in_text(piece * 50_000, "It")
    assert time.process_time() - start < 2


_PIECES = [*"'\"\\ \n#$;<>`=.-{}(a", "-tp", "--seed", "-O", "\0", "${a}"]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(_PIECES), max_size=10).map("".join))
def test_no_text_gives_a_traceback(text):
    try:
        command = command_in_text(f"vllm serve {text}", "It")
        _, flags = read_flags(command.words, may_name_model=True)
    except BadInputError:
        return
    assert read_flags([word for flag in flags for word in flag.words()]) == ("", flags)
