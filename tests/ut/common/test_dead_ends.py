"""Which tokens show that a request's options left none. tests/e2e/test_serving.py sends some."""

import pytest
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from hwplugin.common.checks.dead_ends import is_dead_end

GRAMMAR = {"structured_outputs": StructuredOutputsParams(regex=".*")}
STOPS_TOO_EARLY = {"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 2}
WORD = {"allowed_token_ids": [5], "_bad_words_token_ids": [[6, 7, 5]]}


@pytest.mark.parametrize(
    ("options", "earlier", "token", "expected"),
    [
        (WORD, [1, 6, 7], 0, True),
        (WORD, [7], 5, False),
        (WORD, [7, 6], 5, False),
        # The arbitrary token may itself be one of the allowed ones.
        ({"allowed_token_ids": [0], "_bad_words_token_ids": [[0]]}, [], 0, True),
        (STOPS_TOO_EARLY, [1], 0, True),
        (STOPS_TOO_EARLY, [1, 1], 5, False),
        (STOPS_TOO_EARLY | GRAMMAR, [], 5, False),
        # The grammar accepts token 0, but shares no token with the list.
        ({"allowed_token_ids": [5]} | GRAMMAR, [], 0, True),
        # A token that a thinking budget or a logits processor forced.
        ({"allowed_token_ids": [5], "thinking_token_budget": 1} | GRAMMAR, [], 9, False),
        ({"allowed_token_ids": [5]}, [], 9, False),
    ],
)
def test_a_dead_end(options, earlier, token, expected):
    assert is_dead_end(SamplingParams(**options), earlier, token) == expected
