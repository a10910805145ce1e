"""What the tuner decides from its jobs' results. A scripted runner takes the place of a card."""

import json
from dataclasses import dataclass, field

import pytest
import torch

from hwplugin.bench.tune import checking, compiling, timing
from hwplugin.bench.tune.command import summary
from hwplugin.bench.tune.options import Options
from hwplugin.bench.tune.report import Report
from hwplugin.bench.tune.stages import Tuner
from hwplugin.bench.tune.subject import Subject, Variant, variants
from hwplugin.bench.tune.workers import Outcome
from hwplugin.errors import BadInputError
from hwplugin.kernels.mla import tune_file
from hwplugin.kernels.mla.candidates import candidates
from hwplugin.kernels.mla.tiling import KNOWN_CARDS, Workload
from tests import tune_files

NAME = "Some GPU"
CARD = KNOWN_CARDS["sm120"]
WORKLOAD = Workload("dense", "plain", 16)
DEFAULT, FIRST, *_, LAST = candidates(CARD, WORKLOAD)


def named(tiling, card=CARD):
    return f"sm{card.capability} {Variant.of(WORKLOAD, tiling)}"


@dataclass
class Script:
    """Every tiling takes a second, fits and is right, but for those that are named here."""

    speedups: dict = field(default_factory=dict)
    spilling: tuple = ()
    wrong: tuple = ()
    unreached: tuple = ()  # functions
    failing: tuple = ()  # functions
    ran_seconds: float = 0
    after_each: object = lambda: None
    ran: list = field(default_factory=list)
    deadlines: list = field(default_factory=list)

    def __call__(self, queues, deadline, report):
        self.deadlines.append(deadline)
        for queue in queues:
            for job in queue.jobs:
                self.ran.append((job, queue.settings))
                report(self.outcome(job))
                self.after_each()

    def outcome(self, job):
        function = job.work.func
        if function in self.unreached:
            return Outcome(job, ran_seconds=self.ran_seconds)
        if function in self.failing:
            return Outcome(job, failure="It is off the reference.")
        if function is compiling.compile_variant:
            spills = job.name in self.spilling
            return Outcome(job, {"problems": ["It spills."] if spills else []})
        if function is timing.time_tilings:
            _, workload, tilings = job.work.args
            gains = self.speedups if workload == WORKLOAD else {}
            return Outcome(job, {"seconds": [[1 / gains.get(one, 1)] * 3 for one in tilings]})
        if function is timing.time_beside_rivals:
            return Outcome(job, {"results": [], "notes": ["FlashMLA is absent."]})
        return Outcome(job, failure="It is wrong.") if job.name in self.wrong else Outcome(job, {})

    def jobs_of(self, function):
        return [(job, settings) for job, settings in self.ran if job.work.func is function]


def tune(folder, script, card=CARD):
    report = Report(folder, NAME, card)
    Tuner(Options(started=0), Subject(torch.device("cpu"), card), report, script).run()
    return report


def chosen(report):
    """As the engine would read it."""
    return dict(tune_file.read_tilings(report.path, NAME, report.card))


@pytest.mark.parametrize(
    ("speedups", "winner"),
    [({LAST: 1.029}, None), ({LAST: 1.031}, LAST), ({FIRST: 1.5, LAST: 1.2}, FIRST)],
    ids=["too-little", "enough", "fastest"],
)
def test_a_tiling_must_be_three_percent_faster(tmp_path, speedups, winner):
    assert chosen(tune(tmp_path, Script(speedups))) == ({WORKLOAD: winner} if winner else {})


@pytest.mark.parametrize("fault", ["spilling", "wrong"])
def test_the_fastest_tiling_is_dropped_if_it_spills_or_is_wrong(tmp_path, fault):
    report = tune(tmp_path, Script({FIRST: 2, LAST: 1.1}, **{fault: (named(FIRST),)}))
    assert chosen(report) == {WORKLOAD: LAST}
    said = {"spilling": "over a limit: It spills.", "wrong": f"failed: check {named(FIRST)}"}
    assert any(line.startswith(said[fault]) for line in summary(report, None))


def test_a_failure_is_recorded_and_the_run_goes_on(tmp_path, capsys):
    report = tune(tmp_path, Script({LAST: 2}, wrong=(named(DEFAULT),)))
    saved = json.loads(report.path.read_text())
    assert saved["failures"] == [
        {"stage": "check", "item": named(DEFAULT), "cause": "It is wrong."}
    ]
    assert (saved["finished"], saved["tilings"]) == (True, [])
    assert len(saved["prefill"]) == 2
    assert saved["notes"] == ["FlashMLA is absent."]
    assert f"{named(DEFAULT)} FAILED. It is wrong.\n" in capsys.readouterr().err


def test_the_file_is_whole_and_has_grown_after_every_item(tmp_path):
    path = tmp_path / tune_file.file_name(NAME)
    counts = []

    def count_items():
        saved = json.loads(path.read_text())
        assert not saved["finished"]
        counts.append(sum(len(saved[key]) for key in ("compiled", "checks", "tuning", "prefill")))

    script = Script(after_each=count_items, unreached=(timing.time_beside_rivals,))
    tune(tmp_path, script)
    reached = len(script.ran) - len(script.jobs_of(timing.time_beside_rivals))
    assert sorted(set(counts)) == list(range(1, reached + 1))
    assert list(tmp_path.iterdir()) == [path]


def test_each_stage_has_its_own_deadline_within_the_time_given(tmp_path):
    script = Script()
    tune(tmp_path, script)
    assert script.deadlines == sorted(set(script.deadlines))
    assert len(script.deadlines) == 4
    assert 500 < script.deadlines[-1] < 540


def test_a_tiling_that_there_was_no_time_to_check_is_not_picked(tmp_path):
    report = tune(tmp_path, Script({LAST: 2}, unreached=(checking.check_variant,)))
    assert chosen(report) == {}
    assert len(report.findings.skipped) == len(variants(CARD))
    assert not report.findings.failures


def test_the_winners_are_what_is_timed_beside_the_rivals(tmp_path):
    script = Script({LAST: 2})
    tune(tmp_path, script)
    cards = {job.work.args[0].card for job, _ in script.jobs_of(timing.time_beside_rivals)}
    assert [card.tuned for card in cards] == [((WORKLOAD, LAST),)]


def test_an_earlier_runs_tilings_stay_until_they_are_judged(tmp_path):
    tune_files.write(tmp_path, CARD, NAME)
    earlier = tune_files.last_candidates(CARD)
    cut_short = Script(unreached=(timing.time_tilings,))
    assert chosen(tune(tmp_path, cut_short)) == earlier
    cut_short.wrong = (named(LAST),)
    assert earlier.keys() - chosen(tune(tmp_path, cut_short)).keys() >= {WORKLOAD}
    assert chosen(tune(tmp_path, Script())) == {}


@pytest.mark.parametrize("stage", [timing.time_tilings, timing.time_beside_rivals])
def test_a_tiling_that_fails_at_real_sizes_does_not_serve(tmp_path, stage):
    assert chosen(tune(tmp_path, Script({LAST: 2}))) == {WORKLOAD: LAST}
    assert chosen(tune(tmp_path, Script({LAST: 2}, failing=(stage,)))) == {}


@pytest.mark.parametrize(("seconds", "is_named"), [(5, False), (70, True)])
def test_an_item_that_ran_long_before_its_stage_ended_is_named(tmp_path, seconds, is_named):
    report = tune(tmp_path, Script(unreached=(timing.time_prefill,), ran_seconds=seconds))
    assert any(line.startswith("may have hung: time") for line in summary(report, None)) == is_named


def test_hopper_checks_the_older_cards_kernels_and_times_only_its_own(tmp_path):
    script, hopper = Script(), KNOWN_CARDS["sm90"]
    tune(tmp_path, script, hopper)
    checked = {
        (settings.get("TRITON_OVERRIDE_ARCH"), job.work.args[0].card, job.work.args[1])
        for job, settings in script.jobs_of(checking.check_variant)
    }
    cards = {None: hopper, "sm80": KNOWN_CARDS["sm80"], "sm89": KNOWN_CARDS["sm89"]}
    assert checked == {(arch, card, one) for arch, card in cards.items() for one in variants(card)}
    timed = script.jobs_of(timing.time_tilings) + script.jobs_of(timing.time_beside_rivals)
    assert {settings.get("TRITON_OVERRIDE_ARCH") for _, settings in timed} == {None}


def test_a_folder_that_cannot_be_written_stops_the_run_before_any_job(tmp_path):
    (tmp_path / "file").touch()
    script = Script()
    with pytest.raises(BadInputError, match="Give --out a folder"):
        tune(tmp_path / "file", script)
    assert not script.ran
