"""Reading the flags of `vllm serve` as vLLM reads them."""

import pytest

from hwplugin.errors import BadInputError
from hwplugin.topology.serving.flags import whole_parser
from hwplugin.topology.serving.options import build_parser, read_options
from hwplugin.topology.serving.vllm_flags import RETIRED


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--gpu-memory-util 0.5", "gpu_memory_utilization", 0.5),
        ("--kv_cache_memory=1G", "kv_cache_memory_bytes", 1 << 30),
        ("--dtyp float32 --dtype half", "dtype", "half"),
        ("--enable-lora --no-enable-lora", "enable_lora", False),
        ("--enable-sleep-mode --disable-sleep", "enable_sleep_mode", False),
        ("-ac.backend FLASH_ATTN", "attention_backend", "FLASH_ATTN"),
        ("-sc.num_speculative_tokens=2 -sc.method mtp", "speculative_config", "mtp"),
        ("--spec-model ngram", "speculative_config", "ngram"),
        ("--eplb_config.num-redundant-experts 8", "eplb_config", 8),
        (
            "--hf-overrides.a.b_c 1 --hf-overrides.a.d+ x,y",
            "hf_overrides",
            {"a": {"b_c": 1, "d": ["x", "y"]}},
        ),
        ("--hf-overrides.a+ x --hf-overrides.a+ y", "hf_overrides", {"a": ["x", "y"]}),
        ("--hf-overrides.a 4K", "hf_overrides", {"a": 4096}),
        ('--kv-transfer-config {"a":80m,"b":"1K"}', "kv_transfer_config", {"a": 8e7, "b": "1K"}),
        ("--seed -0.5 --chat-template=a.jinja --max-num-seqs 9", "max_num_seqs", 9),
    ],
)
def test_a_spelling(words, name, value):
    assert getattr(read_options(words.split()), name) == value


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--max-num 4", "ambiguous option: --max-num"),
        ("--runner poling", "invalid choice: 'poling'"),
        ("--hf-overrides.a", "has no value"),
        (f"--hf-overrides{'.a' * 33} 1", "more than 32 parts"),
        ("--attention-config [1]", "not a JSON object"),
    ],
)
def test_a_bad_spelling(words, complaint):
    with pytest.raises(BadInputError, match=complaint):
        read_options(words.split())


def flags_of(parser):
    """Each flag's spellings, with how many values it takes."""
    spellings = {}
    for spelling, action in parser._option_string_actions.items():
        spellings.setdefault(action, set()).add(spelling)
    return {(frozenset(names), action.nargs) for action, names in spellings.items()}


def test_our_flags_are_vllms_and_none_of_its_others_passes_for_one(plugin_undone_afterwards):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    theirs = serve._option_string_actions
    assert flags_of(whole_parser()) == flags_of(serve) - {(frozenset({"-h", "--help"}), 0)}
    assert not RETIRED.keys() & theirs.keys()
    ours = build_parser()._option_string_actions
    read = {theirs[flag].dest for flag in ours}
    assert {flag for flag, action in theirs.items() if action.dest in read} == ours.keys()
    others = theirs.keys() - ours.keys()
    assert [other for other in others if any(flag.startswith(other) for flag in ours)] == []
