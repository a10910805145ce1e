import pickle
import re

import pytest

from hwplugin import envs
from hwplugin.cli.env import markdown_table
from hwplugin.errors import BadInputError
from tests.environment import REPOSITORY


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        (envs.BACKEND, "host", "host"),
        (envs.BACKEND, "  Off\r\n", "off"),
        (envs.BACKEND, "\N{NO-BREAK SPACE}CUDA", "cuda"),
        (envs.BACKEND, "", "auto"),
        (envs.BACKEND, " \t", "auto"),
        (envs.HOST_THREADS, " 12 ", 12),
        (envs.HOST_THREADS, "1024", 1024),
        (envs.HF_TOKEN, " hf_CaseMatters ", "hf_CaseMatters"),
        *((envs.MLA_CHECK, text, True) for text in ("1", "TRUE", "Yes", "on", "")),
        *((envs.MLA_CHECK, text, False) for text in ("0", "False", " no", "OFF")),
    ],
)
def test_a_value_is_read_as_people_write_it(monkeypatch, variable, text, value):
    monkeypatch.setenv(variable.name, text)
    assert variable.get() == value


@pytest.mark.parametrize(
    ("name", "text", "allowed"),
    [
        ("HWPLUGIN_BACKEND", "gpu", "auto, cuda, ascend, host, off"),
        ("HWPLUGIN_MLA_BACKEND", "flash", "auto, triton, torch, vllm"),
        ("HWPLUGIN_MLA_CHECK", "2", "true"),
        ("HWPLUGIN_HOST_THREADS", "-1", "0 to 1024"),
        ("HWPLUGIN_HOST_THREADS", "1025", "0 to 1024"),
        ("HWPLUGIN_HOST_THREADS", "2.5", "whole number"),
    ],
)
def test_a_bad_value_names_the_variable_the_value_and_what_is_allowed(
    monkeypatch, name, text, allowed
):
    monkeypatch.setenv(name, text)
    with pytest.raises(BadInputError, match=f"{name}='{text}'.*{allowed}") as refusal:
        envs.validate()
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_a_sensitive_value_stays_out_of_its_error(monkeypatch):
    secret = envs.EnvVariable("HWPLUGIN_PIN", envs.Integer(0, 9), 0, "A secret.", sensitive=True)
    monkeypatch.setenv(secret.name, "hunter2")
    with pytest.raises(BadInputError) as refusal:
        secret.get()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("HWPLUGIN_BAKEND", "Did you mean HWPLUGIN_BACKEND?"),
        ("hwplugin_mla_backend", "Did you mean HWPLUGIN_MLA_BACKEND?"),
        ("HWPLUGIN_THREADS", "Did you mean HWPLUGIN_HOST_THREADS?"),
        ("HWPLUGIN_ZEBRA", "`hwplugin env` lists them."),
    ],
)
def test_an_unknown_name_gets_a_hint(monkeypatch, name, hint):
    monkeypatch.setenv("HWPLUGIN_BACKEND", "host")
    monkeypatch.setenv(name, "private")
    [warning] = envs.unknown_name_warnings()
    assert warning.startswith(name)
    assert warning.endswith(hint)
    assert "private" not in warning


def test_the_docs_table_is_current():
    manual = (REPOSITORY / "docs/settings.md").read_text()
    assert f"\n\n{markdown_table()}\n\n" in manual, "paste `hwplugin env --markdown` into it"


def test_no_other_module_touches_the_environment():
    touching = [
        path.name
        for path in (REPOSITORY / "hwplugin").rglob("*.py")
        if re.search(r"\b(os\.environ|getenv|putenv|import environ)\b", path.read_text())
    ]
    assert touching == ["envs.py"]
