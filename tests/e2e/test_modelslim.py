"""A ModelSlim checkpoint with no flag. nightly/test_modelslim.py has the tool's own, and Ascend."""

import pytest

from tests.e2e import layouts
from tests.e2e.quantised import checks, decoded, written

pytestmark = pytest.mark.host_only


def test_deepseek_as_huawei_quantises_it(start_engine, tiny_model, tmp_path):
    folder = written.write(tiny_model("deepseek_v3"), tmp_path / "model")
    with start_engine(folder, *layouts.FLAGS) as engine:
        checks.assert_parity_on_host(engine, decoded.reference(folder, tmp_path))
