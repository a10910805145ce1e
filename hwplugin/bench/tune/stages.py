"""The four stages of a run, and what each passes on to the next."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial

from hwplugin import envs
from hwplugin.bench.kernel import sparse_problem
from hwplugin.bench.tune import checking, timing
from hwplugin.bench.tune.compiling import compile_variant
from hwplugin.bench.tune.options import Options
from hwplugin.bench.tune.report import Report, Row
from hwplugin.bench.tune.subject import Subject, Variant, variants
from hwplugin.bench.tune.workers import Job, Outcome, Queue, run_queues
from hwplugin.kernels.mla.candidates import candidates
from hwplugin.kernels.mla.tiling import HOPPER, KNOWN_CARDS, Tiling, Workload, default_tiling

# The share of the time by which each stage ends. What one leaves over, the next may use.
STAGE_ENDS = (("compile", 0.25), ("check", 0.45), ("tune", 0.75), ("time", 1.0))
# Kept back for ending the processes and the interpreter.
CLOSING_SECONDS = 6
LEAST_SPEEDUP = 1.03
# Hopper can run the kernels of these cards, which have other tilings and no warp-group products.
OLDER_TARGETS = ("sm80", "sm89")
MOST_COMPILERS = 16

Runner = Callable[[Sequence[Queue], float, Callable[[Outcome], None]], None]


def speedups(seconds: Sequence[Sequence[float]]) -> list[float]:
    """Each tiling's over the first, as the geometric mean over the batches."""
    means = [statistics.geometric_mean(times) for times in seconds]
    return [means[0] / mean for mean in means]


class Tuner:
    def __init__(
        self, options: Options, subject: Subject, report: Report, runner: Runner = run_queues
    ) -> None:
        self.options = options
        self.subject = subject
        self.report = report
        self.findings = report.findings
        self.runner = runner
        self.older = [
            Subject(subject.device, KNOWN_CARDS[target], override=target)
            for target in (OLDER_TARGETS if subject.card.capability == HOPPER else ())
        ]
        # This card's variants that keep within its limits, and those that also proved right.
        self.fitting: set[Variant] = set()
        self.correct: set[Variant] = set()

    def run(self) -> None:
        self.report.save()
        plans = (self._compile, self._check, self._tune, self._time)
        for (stage, end), plan in zip(STAGE_ENDS, plans, strict=True):
            deadline = self.options.started + end * (self.options.seconds - CLOSING_SECONDS)
            self._run_stage(stage, plan(), deadline)
        self.findings.finished = True
        self.report.save()

    def _run_stage(self, stage: str, queues: list[Queue], deadline: float) -> None:
        total = sum(len(queue.jobs) for queue in queues)
        done = 0

        def record(outcome: Outcome) -> None:
            nonlocal done
            done += 1
            item = {"stage": stage, "item": outcome.job.name}
            if outcome.result is not None:
                outcome.job.record(outcome.result)
            elif outcome.failure:
                self.findings.failures.append(item | {"cause": outcome.failure})
                outcome.job.withdraw()
            else:
                self.findings.skipped.append(item | {"ran_seconds": round(outcome.ran_seconds)})
                return
            verdict = f" FAILED. {outcome.failure}" if outcome.failure else ""
            self._progress(f"{stage} {done}/{total}: {outcome.job.name}{verdict}")

        self._progress(f"{stage}: {total} items")
        self.runner(queues, deadline, record)
        if skipped := sum(item["stage"] == stage for item in self.findings.skipped):
            self._progress(f"{stage}: no time was left for {skipped} items")

    def _progress(self, line: str) -> None:
        self.findings.seconds = round(time.monotonic() - self.options.started, 1)
        self.report.save()
        print(f"[{self.findings.seconds:4.0f} s] {line}", file=sys.stderr, flush=True)

    def _queue(self, subject: Subject, jobs: Sequence[Job]) -> Queue:
        settings = {envs.TRITON_INTERPRET.name: str(int(subject.card.is_interpreter))}
        if subject.override:
            settings[envs.TRITON_OVERRIDE_ARCH.name] = subject.override
        return Queue(jobs, settings)

    def _compile(self) -> list[Queue]:
        if self.subject.card.is_interpreter:
            self.fitting.update(variants(self.subject.card, self.subject.workloads))
            return []
        subjects = [self.subject, *self.older]
        compilers = max(1, min(len(os.sched_getaffinity(0)), MOST_COMPILERS) // len(subjects))
        queues = []
        for subject in subjects:
            jobs = [self._compile_job(subject, variant) for variant in variants(subject.card)]
            queues += [self._queue(subject, jobs[first::compilers]) for first in range(compilers)]
        return queues

    def _compile_job(self, subject: Subject, variant: Variant) -> Job:
        def record(row: Row) -> None:
            # A binary for Hopper says nothing about the older card's registers.
            if subject is self.subject:
                self.findings.compiled.append(asdict(variant) | row)
                if not row["problems"]:
                    self.fitting.add(variant)

        work = partial(compile_variant, variant, subject.card, self.subject.card.capability)
        return Job(f"{subject.label} {variant}", work, record)

    def _check(self) -> list[Queue]:
        return [self._queue(one, self._check_jobs(one)) for one in (self.subject, *self.older)]

    def _check_jobs(self, subject: Subject) -> list[Job]:
        """What the engine would run untuned comes first, and is checked whatever its resources."""
        workloads = subject.workloads
        defaults = {Variant.of(one, default_tiling(subject.card, one)) for one in workloads}
        everything = variants(subject.card, workloads)
        others = [
            variant
            for variant in everything
            if variant not in defaults and (subject.override or variant in self.fitting)
        ]
        return [
            *(self._variant_check(subject, one) for one in everything if one in defaults),
            *(self._check_job(subject, *named) for named in checking.other_checks(subject).items()),
            *(self._variant_check(subject, variant) for variant in others),
        ]

    def _variant_check(self, subject: Subject, variant: Variant) -> Job:
        work = partial(checking.check_variant, subject, variant)
        return self._check_job(subject, str(variant), work, variant)

    def _check_job(
        self, subject: Subject, name: str, work: Callable[[], None], variant: Variant | None = None
    ) -> Job:
        name = f"{subject.label} {name}"

        def record(_: Row) -> None:
            self.findings.checks.append(name)
            if variant and subject is self.subject:
                self.correct.add(variant)

        return Job(name, work, record)

    def _tune(self) -> list[Queue]:
        failed = {failure["item"] for failure in self.findings.failures}
        for workload, tiling in list(self.report.tilings.items()):  # an earlier run's
            if f"{self.subject.label} {Variant.of(workload, tiling)}" in failed:
                del self.report.tilings[workload]
        jobs = []
        for workload in self.subject.workloads:
            default, *others = candidates(self.subject.card, workload)
            others = [tiling for tiling in others if Variant.of(workload, tiling) in self.correct]
            if others and Variant.of(workload, default) in self.correct:
                jobs.append(self._tune_job(workload, [default, *others]))
        return [self._queue(self.subject, jobs)]

    def _tune_job(self, workload: Workload, tilings: list[Tiling]) -> Job:
        def record(row: Row) -> None:
            gains = speedups(row["seconds"])
            timed = [
                {"tiling": asdict(tiling), "seconds": seconds, "speedup": gain}
                for tiling, seconds, gain in zip(tilings, row["seconds"], gains, strict=True)
            ]
            self.findings.tuning.append({"workload": asdict(workload), "candidates": timed})
            if max(gains) >= LEAST_SPEEDUP:
                self.report.tilings[workload] = tilings[gains.index(max(gains))]
            elif self.report.tilings.get(workload) in tilings:
                del self.report.tilings[workload]

        work = partial(timing.time_tilings, self.subject, workload, tilings)
        return Job(str(workload), work, record, partial(self._withdraw, workload))

    def _withdraw(self, workload: Workload) -> None:
        """Timing is the only check at real sizes, so a tiling that fails there must not serve."""
        self.report.tilings.pop(workload, None)

    def _time(self) -> list[Queue]:
        card = replace(self.subject.card, tuned=tuple(self.report.tilings.items()))
        tuned = replace(self.subject, card=card)

        def record(row: Row) -> None:
            self.findings.results += row["results"]
            self.findings.notes += [
                note for note in row["notes"] if note not in self.findings.notes
            ]

        jobs = [
            Job(
                f"{grid.families[0]} {grid.kv_dtypes[0]}, {grid.heads[0]} heads x "
                f"{grid.query_lens[0]}, {grid.batches[0]} requests of {grid.contexts[0]} tokens",
                partial(timing.time_beside_rivals, tuned, grid, self.options.rivals),
                record,
                partial(self._withdraw, timing.workload_of(grid)),
            )
            for grid in timing.benchmark_shapes(tuned)
        ]
        jobs += [
            Job(
                f"sparse prefill with {heads} index heads",
                partial(timing.time_prefill, tuned, heads),
                self.findings.prefill.append,
                partial(self._withdraw, timing.PREFILL_WORKLOAD),
            )
            for heads in sparse_problem.INDEX_HEADS
        ]
        return [self._queue(tuned, jobs)]
