from functools import partial

import pytest

from tests.e2e.engine import Node, serve
from tests.e2e.hosts import two_hosts


def _on_the_backend_under_test(launch, request, tmp_path_factory):
    def start(*arguments, **settings):
        log = tmp_path_factory.mktemp("engine") / "server.log"
        settings = {"HWPLUGIN_BACKEND": request.config.getoption("--backend"), **settings}
        return launch(*arguments, log=log, **settings)

    return start


@pytest.fixture(scope="session")
def start_engine(request, tmp_path_factory):
    """`with start_engine(model, *flags, **environment) as engine`."""
    return _on_the_backend_under_test(serve, request, tmp_path_factory)


@pytest.fixture(scope="session")
def start_node(request, tmp_path_factory):
    """`node = start_node(model, *flags, host=host, **environment)`."""
    return _on_the_backend_under_test(Node, request, tmp_path_factory)


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model, by its name in `tiny_models`."""
    from tests.e2e import tiny_models

    return partial(tiny_models.build, root=tmp_path_factory.mktemp("models"))
