"""A run as its records show it at one moment."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onsave.base.ranking import is_usually_minimised
from onsave.ledger.records import (
    AVERAGES,
    CheckpointState,
    CurrentBenchmark,
    DueJob,
    JobRecord,
    PushRecord,
    RunRecord,
    SaveRecord,
    SkipKind,
)


@dataclass
class Entry:
    """One save of one step, and all that has happened to it."""

    folder: Path
    save: SaveRecord
    push: PushRecord = field(default_factory=PushRecord)
    job_records: dict[str, JobRecord] = field(default_factory=dict)  # by benchmark
    superseded: bool = False  # the step was saved again later
    abandoned: bool = False  # training went back to an earlier step, so this save is not on the curve
    may_have_state_pin: bool = True  # if not, `unsent_states` need not look
    benchmarks: Mapping[str, CurrentBenchmark] = field(default_factory=dict)  # the run's, by name
    averages: Mapping[str, list[str]] = field(default_factory=dict)  # the run's: the scores that each is the mean of

    @property
    def step(self) -> int:
        return self.save.step

    @property
    def state(self) -> CheckpointState:
        if self.superseded:
            return "superseded"
        if self.save.skipped and self.push.commit is None:
            return "skipped"
        return self.push.state

    @property
    def reason(self) -> str | None:
        """Why it is not published."""
        if self.skip_kind and self.save.skipped:
            return self.save.skipped.reason
        return self.push.error if self.state in ("pending", "failed") else None

    @property
    def skip_kind(self) -> SkipKind | None:
        return self.save.skipped.kind if self.save.skipped and self.state == "skipped" else None

    @property
    def is_off_cadence(self) -> bool:
        return self.skip_kind is SkipKind.OFF_CADENCE

    @property
    def is_lost(self) -> bool:
        """Whether it was skipped although the user wanted it published."""
        return self.skip_kind is SkipKind.ERROR

    @property
    def due_jobs(self) -> list[DueJob]:
        due = [DueJob(name, plan) for name, plan in self.save.plans.items() if name not in self.job_records]
        return due if due and self.state in ("pending", "published", "failed") else []

    @property
    def jobs(self) -> Mapping[str, JobRecord]:
        """Every job by its benchmark, with those that are only due."""
        if due := self.due_jobs:
            return self.job_records | {job.benchmark: job.first_record() for job in due}
        return self.job_records

    @property
    def pin(self) -> Path:
        return self.folder / "pin"

    @property
    def state_pin(self) -> Path:
        return self.folder / "state"

    @property
    def has_state_pin(self) -> bool:
        return self.may_have_state_pin and bool(self.save.state_files) and self.state_pin.exists()

    @property
    def template(self) -> Path:
        """The config and tokenizer from when it was saved. It exists only if training has been restarted since."""
        return self.folder / "template"

    @property
    def staging(self) -> Path:
        """The export, from the first attempt to upload it until it is published."""
        return self.folder / "staging"

    @property
    def export(self) -> Path:
        """The verified files of a revision on the Hub, kept until its jobs have ended so that they need no download."""
        return self.folder / "export"

    def export_is_unchanged(self) -> bool:
        """Its weights may be hard links to the checkpoint's, which another program could write into."""
        try:
            stats = {name: (self.export / name).stat() for name in self.push.export}
        except FileNotFoundError:
            return False
        return bool(stats) and self.push.export == {name: [s.st_size, s.st_mtime_ns] for name, s in stats.items()}

    @property
    def is_trained_here(self) -> bool:
        """False for a model that was given to `onsave bench`, and for a checkpoint from before the run."""
        return not self.push.foreign and self.skip_kind is not SkipKind.NOT_OURS

    @property
    def is_ours(self) -> bool:
        """Whether this run published this save, and the store still holds it."""
        return self.state == "published" and not self.push.foreign

    @property
    def is_from_repo(self) -> bool:
        """Whether it was published from another disk, and a resume has taken its record from the repo."""
        return self.state == "pruned" if self.push.foreign else bool(self.push.commit and not self.save.files)

    def has_scores_from_repo(self, benchmark: str) -> bool:
        """Whether a resume has taken these scores, or all that are averaged, from the repo. Such a job has no name."""
        jobs = map(self.scored_job, self.averaged_benchmarks if benchmark == AVERAGES else [benchmark])
        return not any(job and job.name for job in jobs)

    @property
    def averaged_benchmarks(self) -> set[str]:
        return {part.partition("/")[0] for parts in self.averages.values() for part in parts}

    def job_folder(self, job: JobRecord) -> Path:
        return self.folder / "jobs" / job.name

    def job_log(self, job: JobRecord) -> Path:
        return self.job_folder(job) / "log.txt"

    def is_outdated(self, job: JobRecord) -> bool:
        """Whether the job was started with a definition of its benchmark that has been changed since."""
        current = self.benchmarks.get(job.benchmark)
        return current is not None and job.definition not in ("", current.definition)

    def outdated_scores(self, job: JobRecord) -> dict[str, float]:
        """The scores under an earlier definition, for as long as there are none under the current one."""
        if job.state == "done":
            return job.scores if self.is_outdated(job) else {}
        return {} if self.scored_job(job.benchmark) else job.previous.get("scores", {})

    def scored_job(self, benchmark: str) -> JobRecord | None:
        """The finished job of the current definition. After `bench --force`: the old one, until the new is done."""
        job = self.job_records.get(benchmark)
        if job and job.state != "done":
            job = JobRecord(**job.previous) if job.previous else None
        return None if job is None or self.is_outdated(job) else job

    def current_scores(self, benchmark: str) -> dict[str, float]:
        """The scores that belong on the curve, and so may be compared with those of other steps."""
        if benchmark == AVERAGES and self.averages:
            return {name: mean for name, parts in self.averages.items() if (mean := self._mean(parts)) is not None}
        return job.scores if not self.abandoned and (job := self.scored_job(benchmark)) else {}

    def all_scores(self) -> dict[str, dict[str, float]]:
        """The current scores by benchmark and metric, and then the averages."""
        return {name: scores for name in (*self.job_records, AVERAGES) if (scores := self.current_scores(name))}

    def score(self, by: str) -> float | None:
        """The current score named `benchmark/metric`, if there is one."""
        benchmark, _, metric = by.partition("/")
        return self.current_scores(benchmark).get(metric)

    def stderr(self, by: str) -> float | None:
        """The standard error of that score. An average has one if all of its parts do."""
        if self.score(by) is None:
            return None
        parts, by_task = parts_of(by, self.averages), defaultdict[str, float](float)
        for part in parts:
            benchmark, _, metric = part.partition("/")
            if not (job := self.scored_job(benchmark)) or (error := job.stderr.get(metric)) is None:
                return None
            by_task[part.rpartition("/")[0]] += error  # metrics of the same items are not independent
        return math.hypot(*by_task.values()) / len(parts)

    def _mean(self, parts: list[str]) -> float | None:
        scores = [score for part in parts if (score := self.score(part)) is not None]
        return math.fsum(scores) / len(parts) if len(scores) == len(parts) else None


def parts_of(by: str, averages: Mapping[str, list[str]]) -> list[str]:
    """The scores that an average is the mean of. Any other score is its own only part."""
    benchmark, _, name = by.partition("/")
    return averages[name] if benchmark == AVERAGES and name in averages else [by]


@dataclass
class RunView:
    root: Path  # the `_onsave` folder
    run: RunRecord
    entries: list[Entry]  # by step, then by time of saving
    damaged: list[str]  # a message for each record that could not be read
    benchmarks: dict[str, CurrentBenchmark] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for entry in self.entries:
            entry.averages = self.averages

    @property
    def averages(self) -> dict[str, list[str]]:
        return self.run.settings.get(AVERAGES, {})

    @property
    def stated_modes(self) -> dict[str, str]:
        """The mode of each score that the recipe ranks by. The first one decides the best step."""
        modes: dict[str, str] = {}
        for key in ("best_branch", "keep", "keep_revisions"):
            if by := (ranking := self.run.settings.get(key) or {}).get("by"):
                modes.setdefault(by, ranking.get("mode", "max"))
        return modes

    @property
    def current(self) -> list[Entry]:
        """The save that counts for each step."""
        return [entry for entry in self.entries if not entry.superseded]

    @property
    def curve(self) -> list[Entry]:
        """The saves that led to the newest one."""
        return [entry for entry in self.entries if not entry.superseded and not entry.abandoned]

    @property
    def newest_training(self) -> RunRecord | SaveRecord:
        """The record with its number and ancestors. A fresh start counts only once it has saved something."""
        saves = [entry.save for entry in self.entries if entry.is_trained_here]
        newest = max(saves, key=lambda save: save.training, default=None)
        return self.run if newest is None or (self.run.ancestors and self.run.training > newest.training) else newest

    @property
    def has_ended(self) -> bool:
        """Whether the newest step is the last of its training."""
        own = [entry for entry in self.curve if entry.is_trained_here] or self.curve
        return any(entry.save.last for entry in own[-1:])

    @property
    def on_stale_branches(self) -> list[Entry]:
        """Superseded saves that are still on their branch, because the save that replaces them was skipped."""
        skipped = {entry.step for entry in self.in_state("skipped")}
        return [entry for entry in self.in_state("superseded") if entry.step in skipped and entry.push.commit]

    @property
    def unsent_states(self) -> list[Entry]:
        """Saves whose training state is pinned for `resume_from_hub`, oldest first."""
        pinned = [entry for entry in self.entries if entry.has_state_pin]
        return sorted(pinned, key=lambda entry: entry.save.saved_at)

    def in_state(self, *states: CheckpointState) -> list[Entry]:
        return [entry for entry in self.entries if entry.state in states]

    def path_of(self, entry: Entry) -> Path | None:
        """The revision's folder, in the local store."""
        return self.root / entry.push.path if entry.push.path and entry.state == "published" else None


def mode_of(by: str, *views: RunView) -> str:
    """Whether "max" or "min" is the best of a score. The first recipe that ranks by it decides, or else its name."""
    for view in views:
        if mode := view.stated_modes.get(by):
            return mode
    parts = parts_of(by, {name: parts for view in reversed(views) for name, parts in view.averages.items()})
    return "min" if all(map(is_usually_minimised, parts)) else "max"


def mark_abandoned(view: RunView) -> None:
    """Find the saves that a rollback or a fresh start has left behind."""
    own = [entry for entry in view.entries if entry.is_trained_here]
    newest = view.newest_training
    saved_again_at: dict[int, float] = {}  # by training: the last time that one of the steps so far was saved again
    for before, entry in zip([None, *own], own, strict=False):
        save = entry.save
        is_kept = save.training == newest.training or save.step <= newest.ancestors.get(str(save.training), -1)
        # Earlier releases did not number the trainings, so their rollbacks show only in the order of the saves.
        is_rolled_back = save.saved_at < saved_again_at.get(save.training, 0)
        entry.abandoned = not entry.superseded and (is_rolled_back or not is_kept)
        if before and _was_trained_again(before.save, save):
            saved_again_at[save.training] = max(save.saved_at, saved_again_at.get(save.training, 0))


def _was_trained_again(old: SaveRecord, new: SaveRecord) -> bool:
    """A folder without a stamp can be recorded twice, because its id changes when a file is added or copied."""
    is_same_step = (old.step, old.training) == (new.step, new.training)
    return is_same_step and not (old.skipped or new.adopted or (new.files and new.files == old.files))
