"""Speculation on more layouts and models, on host and on an NPU."""

import pytest

from tests.e2e import layouts, npu_checks, parity, speculation
from tests.e2e.test_speculation import assert_no_output_changes, model, outputs, plain  # noqa: F401

DCP = ("-tp", 2, "-dcp", 2)
NPU_FLAGS = (*npu_checks.FLAGS, *npu_checks.SMALL_CACHE, "--dtype", "float16")


def name_of(value):
    return " ".join(map(str, value)) if isinstance(value, tuple | dict) else None


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("method", "flags", "settings"),
    [
        ("mtp", (), {}),
        ("ngram", DCP, {}),
        ("mtp", DCP, {}),
        ("mtp", DCP, {"HWPLUGIN_MLA_BACKEND": "triton"}),
        ("mtp", ("-pp", 2), {}),
        ("mtp", ("--no-async-scheduling",), {}),
    ],
    ids=name_of,
)
def test_layout(start_engine, model, plain, method, flags, settings):  # noqa: F811
    drafts = speculation.flags(method)
    assert_no_output_changes(start_engine, model, plain, *drafts, *flags, **settings)


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("name", "method", "flags"),
    [("glm_moe_dsa", "mtp", DCP), ("glm4_moe", "mtp", ()), ("gemma2", "ngram", ())],
    ids=name_of,
)
def test_model(start_engine, tiny_model, name, method, flags):
    folder = speculation.with_mtp(tiny_model(name)) if method == "mtp" else tiny_model(name)
    with start_engine(folder, *layouts.FLAGS) as engine:
        expected = outputs(engine)
    sharing = {"index_share_for_mtp_iteration": True} if name == "glm_moe_dsa" else {}
    drafts = speculation.flags(method, **sharing)
    assert_no_output_changes(start_engine, folder, expected, *drafts, *flags)


@pytest.mark.parametrize(
    ("changes", "method", "flags"),
    [
        (npu_checks.DEEPSEEK, "mtp", ()),
        (npu_checks.DEEPSEEK, "mtp", DCP),
        (npu_checks.DEEPSEEK, "ngram", DCP),
        ({"name": "glm4_moe"}, "ngram", ()),
        (npu_checks.GLM_SPARSE, "mtp", ()),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else name_of(value),
)
def test_on_an_npu(start_npu_engine, npu, tiny_model, changes, method, flags):
    """In half precision a near tie may fall either way, so the check is teacher-forced."""
    folder, devices = speculation.with_mtp(tiny_model(**changes)), 2 if flags else 1
    drafts = speculation.flags(method)
    with start_npu_engine(folder, *NPU_FLAGS, *drafts, *flags, devices=devices) as engine:
        gaps = parity.errors(parity.load_reference(folder), speculation.answers(engine))
        print(f"mean gap: {gaps.mean():.4f}, largest {gaps.max():.4f}")
        assert gaps.mean() <= npu_checks.TOLERANCES["float16"]
        speculation.assert_some_drafts_stood_and_some_fell(engine)
        if npu.is_emulated:
            assert npu_checks.operators_in_a_steady_step(engine, 2, new_tokens=32)
