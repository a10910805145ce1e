import json
import sys
from pathlib import Path

import pytest

from hwplugin.cli import main

SHARED_PLANNER = Path(__file__).resolve().parents[4] / "shared" / "planner"


@pytest.fixture(scope="session")
def shared_planner():
    """Public configs, logs and tool output, which are kept beside the repository, not in it."""
    if not SHARED_PLANNER.is_dir():
        pytest.skip("../shared/planner, which holds other people's files, is absent")
    return SHARED_PLANNER


@pytest.fixture
def hwplugin(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["hwplugin", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def save(tmp_path):
    def write(config, name="config.json"):
        content = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / name).write_bytes(content)
        return tmp_path

    return write
