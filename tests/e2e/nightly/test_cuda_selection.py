"""The tests of vLLM's selector, on the cards that the default run leaves out."""

import pytest

from tests.e2e.test_cuda_selection import *  # noqa: F403
from tests.e2e.test_cuda_selection import CORE_CARDS, STOCK_CHOICE


@pytest.fixture(scope="module", params=sorted({*STOCK_CHOICE} - {*CORE_CARDS}), ids="sm{}".format)
def card(request):
    return request.param
