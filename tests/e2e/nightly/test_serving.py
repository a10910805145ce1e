"""More mixes of request options than the default run has time for."""

from tests.e2e.engine import SMOLLM2
from tests.e2e.test_serving import assert_no_mix_of_options_stops


def test_no_mix_of_options_stops_the_engine(start_engine):
    with start_engine(SMOLLM2) as engine:
        assert_no_mix_of_options_stops(engine, batches=20)
