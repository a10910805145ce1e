import pytest


@pytest.fixture(scope="module")
def library_cache(tmp_path_factory):
    """Keeps what a module's tests build out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HWPLUGIN_CACHE_DIR", str(tmp_path_factory.mktemp("libraries")))
        yield
