"""A run's records as curves: for each benchmark and metric, a score or a gap at every step where one is due."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onsave.base.errors import BadInput, unknown
from onsave.base.ranking import best_first, is_usually_minimised
from onsave.ledger.records import UNFINISHED, JobRecord
from onsave.ledger.view import Entry, RunView

_JOB_REASONS = {  # for a job whose record gives none
    "pending": "the job is not submitted yet",
    "submitted": "the job is queued",
    "running": "the job has not ended yet",
    "failed": "the job failed",
    "cancelled": "the job was cancelled",
}
_FEW_METRICS = 3  # a benchmark with more leads with one of them


@dataclass(frozen=True)
class Gap:
    """Why a score that is due is not there."""

    state: str
    reason: str

    @property
    def kind(self) -> str:
        if self.state in UNFINISHED:
            return "waiting"
        return "failed" if self.state == "failed" else "absent"


@dataclass(frozen=True)
class Slot:
    """One benchmark at one step."""

    entry: Entry
    job: JobRecord | None
    gap: Gap | None


@dataclass(frozen=True)
class Point:
    slot: Slot
    step: int
    value: float
    stderr: float | None


@dataclass(frozen=True, eq=False)
class Curve:
    benchmark: str
    metric: str
    slots: dict[int, Slot]  # by step
    points: dict[int, Point]
    lower_is_better: bool

    @property
    def name(self) -> str:
        return f"{self.benchmark}/{self.metric}"

    @cached_property
    def best(self) -> Point:
        scores = {step: point.value for step, point in self.points.items()}
        return self.points[best_first(scores, "min" if self.lower_is_better else "max")[0]]

    @property
    def rivals(self) -> int:
        """How many other steps are within one standard error of the best."""
        best = self.best
        if not best.stderr:
            return 0
        return sum(abs(point.value - best.value) <= best.stderr for point in self.points.values()) - 1

    def gap_at(self, step: int) -> Gap | None:
        if step in self.points or step not in self.slots:
            return None
        return self.slots[step].gap or Gap("missing", "the result does not have this metric")

    def format(self, number: float) -> str:
        return format(number, self._precision)

    def text(self, point: Point) -> str:
        return self.format(point.value) + ("" if point.stderr is None else f" ± {self.format(point.stderr)}")

    @cached_property
    def _precision(self) -> str:
        """One for the whole curve, so that its digits line up."""
        largest = max(abs(point.value) for point in self.points.values())
        if largest >= 1e9 or 0 < largest < 1e-3:
            return ".3e"
        return ".4f" if largest < 10 else ".2f" if largest < 10_000 else ",.0f"


@dataclass(frozen=True)
class Benchmark:
    name: str
    slots: dict[int, Slot]  # by step; one that `every` leaves out has none
    curves: list[Curve]
    leading: list[Curve]  # shown where there is no room for all


@dataclass(frozen=True)
class Report:
    view: RunView
    entries: list[Entry]
    benchmarks: list[Benchmark]
    ranked: Curve | None  # decides the best step
    awaited: str | None  # the score that would decide it, while no step has one


def report_of(view: RunView, by: str | None = None, mode: str | None = None) -> Report:
    """`by` is benchmark/metric and `mode` is max or min. What is not given comes from the run's settings."""
    settings = view.run.settings
    entries = [entry for entry in view.current if entry.state != "skipped" or entry.is_lost]
    slots = {name: _slots(entries, name) for name in _benchmark_names(settings, entries)}
    points = {name: _points(due) for name, due in slots.items()}
    names = [f"{name}/{metric}" for name, metrics in points.items() for metric in metrics]
    if by is not None and by not in names:
        raise BadInput(f"--by: {unknown('score', by, names) if names else 'the run has no scores yet.'}")

    modes = _modes(settings)
    by = by or next(iter([*modes, *names]), None)
    if by and mode:
        modes[by] = mode
    benchmarks = [_benchmark(name, slots[name], points[name], by, modes) for name in slots]
    ranked = next((curve for benchmark in benchmarks for curve in benchmark.curves if curve.name == by), None)
    return Report(view, entries, benchmarks, ranked, None if ranked else by)


def checkpoint_gap(entry: Entry) -> Gap | None:
    """The gap that a checkpoint without a revision leaves in every curve."""
    if entry.state == "published":
        return None
    usual = "the revision was pruned" if entry.state == "pruned" else "the checkpoint is not published"
    return Gap(entry.state, entry.reason or usual)


def _benchmark_names(settings: dict[str, Any], entries: list[Entry]) -> list[str]:
    """Those of the recipe in its order, then those of earlier recipes and of `onsave bench`."""
    names = [benchmark["name"] for benchmark in settings.get("benchmarks", [])]
    names += [name for entry in entries for name in (*entry.save.plans, *entry.jobs)]
    return list(dict.fromkeys(names))


def _modes(settings: dict[str, Any]) -> dict[str, str]:
    """The scores that the recipe ranks by, the one that decides the best step first."""
    modes: dict[str, str] = {}
    for key in ("best_branch", "keep", "keep_revisions"):
        if by := (ranking := settings.get(key) or {}).get("by"):
            modes.setdefault(by, ranking.get("mode", "max"))
    return modes


def _slots(entries: list[Entry], benchmark: str) -> dict[int, Slot]:
    slots = {}
    for entry in entries:
        job = entry.jobs.get(benchmark)
        if job or benchmark in entry.save.plans:
            slots[entry.step] = Slot(entry, job, _gap(entry, job or JobRecord(benchmark=benchmark)))
    return slots


def _gap(entry: Entry, job: JobRecord) -> Gap | None:
    if job.state == "done":
        return None if any(map(_is_number, job.scores.values())) else Gap("missing", "the result has no scores")
    if job.state == "pending" and (gap := checkpoint_gap(entry)):
        return gap
    return Gap(job.state, job.error or _JOB_REASONS[job.state])


def _points(slots: dict[int, Slot]) -> dict[str, dict[int, Point]]:
    """By metric and step."""
    metrics: dict[str, dict[int, Point]] = {}
    for step, slot in slots.items():
        if slot.gap or slot.job is None:
            continue
        for metric, value in slot.job.scores.items():
            if _is_number(value):
                stderr = slot.job.stderr.get(metric, math.nan)
                point = Point(slot, step, value, abs(stderr) if _is_number(stderr) else None)
                metrics.setdefault(metric, {})[step] = point
    return metrics


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _benchmark(
    name: str, slots: dict[int, Slot], points: dict[str, dict[int, Point]], by: str | None, modes: dict[str, str]
) -> Benchmark:
    curves = []
    for metric, scored in points.items():
        mode = modes.get(f"{name}/{metric}") or ("min" if is_usually_minimised(metric) else "max")
        curves.append(Curve(name, metric, slots, scored, lower_is_better=mode == "min"))
    leading = curves if len(curves) <= _FEW_METRICS else [curve for curve in curves if curve.name == by] or curves[:1]
    return Benchmark(name, slots, curves, leading)
