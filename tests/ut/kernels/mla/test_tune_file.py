"""Finding and reading the file that `hwplugin tune` leaves, and what the launchers make of it."""

import codecs
import json
from dataclasses import replace

import pytest
import torch

from hwplugin.errors import BadInputError
from hwplugin.kernels.mla import tune_file
from hwplugin.kernels.mla.candidates import WORKLOADS, candidates
from hwplugin.kernels.mla.decode import carve_workspace, workspace_bytes
from hwplugin.kernels.mla.shapes import DecodeShape
from hwplugin.kernels.mla.tiling import (
    INTERPRETER,
    KNOWN_CARDS,
    TUNED_HEAD_SHAPE,
    Workload,
    default_tiling,
    serving_tiling,
)
from tests import tune_files

CPU, META = torch.device("cpu"), torch.device("meta")
A100, A100_NAME = KNOWN_CARDS["sm80"], "NVIDIA A100-SXM4-80GB"
TUNED_A100 = replace(A100, tuned=tuple(tune_files.last_candidates(A100).items()))


def read(path):
    return tune_file.read_tilings(path, A100_NAME, A100)


@pytest.fixture
def saved(tmp_path):
    return tune_files.write(tmp_path, A100, A100_NAME)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The user's and the package's, both empty, as a new process would find them."""
    users, packaged = tmp_path / "cache", tmp_path / "packaged"
    users.mkdir()
    packaged.mkdir()
    monkeypatch.setenv("HWPLUGIN_CACHE_DIR", str(users))
    monkeypatch.setattr(tune_file, "PACKAGED", packaged)
    tune_file._search.cache_clear()
    yield users, packaged
    tune_file._search.cache_clear()


def test_a_file_is_named_after_its_card_and_read_whole(saved):
    assert saved.name == "tune-nvidia-a100-sxm4-80gb.json"
    assert read(saved) == TUNED_A100.tuned
    assert tune_file.file_name("../../A 40") == "tune-a-40.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_reads_the_same(saved, encoding):
    text = json.dumps(json.loads(saved.read_text()), indent="\t", sort_keys=True)
    saved.write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    assert read(saved) == TUNED_A100.tuned


@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"kernel_hash": "0" * 16},
        {"card": tune_file.identity("NVIDIA A800", A100)["card"]},
        {"card": tune_file.identity(A100_NAME, KNOWN_CARDS["sm86"])["card"]},
    ],
    ids=["format", "hash", "name", "capability"],
)
def test_a_stale_file_says_what_differs(tmp_path, change):
    with pytest.raises(BadInputError, match=f"is stale: its {next(iter(change))} is"):
        read(tune_files.write(tmp_path, A100, A100_NAME, **change))


def test_the_hash_follows_the_kernels_source(tmp_path, monkeypatch):
    monkeypatch.setattr(tune_file, "KERNELS", tmp_path)
    hashes = []
    for source in ("x = 1", "x = 2", "x = 1"):
        (tmp_path / "kernel.py").write_text(source)
        hashes.append(tune_file.kernel_hash.__wrapped__())
    assert hashes[0] == hashes[2] != hashes[1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "char"),
        (lambda _: "", "Expecting value"),
        (lambda _: "[]", "list indices"),
        (lambda _: "[" * 100_000, "recursion"),
        (lambda text: text + " " * tune_file.MAX_BYTES, "over 8 MiB"),
        (lambda text: text.replace('"tilings"', '"tiles"'), "lacks the key 'tilings'"),
        (lambda text: text.replace('"warps": 4', '"warps": 3'), "the tuner never picks"),
    ],
    ids=["cut", "empty", "list", "deep", "huge", "key", "edited"],
)
def test_a_damaged_file_names_the_damage_and_the_remedy(saved, damage, cause):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(BadInputError, match=f"(?s)is damaged .*{cause}.*hwplugin tune"):
        read(saved)


def test_the_users_file_goes_before_the_packages(folders):
    users, packaged = folders
    tune_files.write(packaged, tilings=[])
    path = tune_files.write(users)
    tuning = tune_file.find_tuning(CPU)
    assert (tuning.path, tuning.warnings) == (path, ())
    assert dict(tuning.card.tuned) == tune_files.last_candidates()


def test_a_stale_file_is_passed_over_with_a_warning(folders):
    users, packaged = folders
    stale = tune_files.write(users, kernel_hash="old")
    path = tune_files.write(packaged)
    tuning = tune_file.find_tuning(CPU)
    assert tuning.path == path
    [warning] = tuning.warnings
    assert warning.startswith(f"{stale} is stale")


def test_without_a_file_the_defaults_serve_in_silence(folders):
    assert tune_file.find_tuning(CPU) == tune_file.Tuning(INTERPRETER)


def test_the_setting_turns_the_file_off(folders, monkeypatch):
    tune_files.write(folders[0])
    monkeypatch.setenv("HWPLUGIN_TUNED_TILINGS", "0")
    assert tune_file.tuned_card(CPU) == INTERPRETER


def test_a_tuned_tiling_serves_the_counts_below_its_own_unless_it_pads_more():
    tuned = dict(TUNED_A100.tuned)

    def served(queries):
        return serving_tiling(TUNED_A100, Workload("dense", "plain", queries), TUNED_HEAD_SHAPE)

    assert served(8) == served(16) == tuned[Workload("dense", "plain", 16)]
    assert served(4096) == tuned[Workload("dense", "plain", 512)]
    assert tuned[Workload("dense", "plain", 128)].queries == 64
    assert served(96) == default_tiling(A100, Workload("dense", "plain", 96))


@pytest.mark.parametrize("shape", [((256, 64), 64), ((512, 64), 16)], ids=["head", "page"])
def test_other_shapes_keep_their_defaults(shape):
    for workload in WORKLOADS:
        assert serving_tiling(TUNED_A100, workload, *shape) == default_tiling(A100, workload)


@pytest.mark.parametrize("target", KNOWN_CARDS)
def test_the_workspace_holds_whatever_the_tuner_picks(target):
    for workload in (one for one in WORKLOADS if one.family == "dense"):
        for tiling in candidates(KNOWN_CARDS[target], workload):
            card = replace(KNOWN_CARDS[target], tuned=((workload, tiling),))
            size = workspace_bytes(1, workload.queries, 512, card)
            workspace = torch.empty(size, dtype=torch.uint8, device=META)
            shape = DecodeShape(1, 1, workload.queries, 512, 64, 64)
            workers = tiling.grid(card, workload.queries)[1]
            parts = carve_workspace(workspace, workers, shape, META)
            assert sum(part.nbytes for part in parts) <= size
