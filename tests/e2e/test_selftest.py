"""`selftest` with bad input. nightly/test_selftest.py has the full runs."""

import pytest

from tests.e2e import selftest


@pytest.mark.host_only
def test_an_unknown_item_is_bad_input():
    result = selftest.run("--json", only=["npu_swiglu"], HWPLUGIN_BACKEND="host")
    assert (result.returncode, result.stdout) == (2, "")
    assert "host backend has no item 'npu_swiglu'. Give --only one of: c_decode," in result.stderr
