import contextlib
from functools import partial

import pytest

from tests.e2e.engine import serve


@pytest.fixture(scope="session")
def start_engine(request, tmp_path_factory):
    """`with start_engine(model, *flags, **environment) as engine` on the backend under test."""
    backend = request.config.getoption("--backend")

    @contextlib.contextmanager
    def start(*arguments, **settings):
        log = tmp_path_factory.mktemp("engine") / "server.log"
        with serve(*arguments, log=log, HWPLUGIN_BACKEND=backend, **settings) as engine:
            yield engine

    return start


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model, by its name in `tiny_models`."""
    from tests.e2e import tiny_models

    return partial(tiny_models.build, root=tmp_path_factory.mktemp("models"))
