"""A run as its records show it at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onsave.ledger.records import (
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
    benchmarks: Mapping[str, CurrentBenchmark] = field(default_factory=dict)  # the run's, by name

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
    def template(self) -> Path:
        """The config and tokenizer from when it was saved. It exists only if training has been restarted since."""
        return self.folder / "template"

    @property
    def staging(self) -> Path:
        """The export, from the first attempt to upload it until it is published."""
        return self.folder / "staging"

    @property
    def is_ours(self) -> bool:
        """Whether this run published this save, and the store still holds it."""
        return self.state == "published" and not self.push.foreign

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
        return job.previous.get("scores", {})

    def current_scores(self, benchmark: str) -> dict[str, float]:
        """The scores that belong on the curve, and so may be compared with those of other steps."""
        job = self.job_records.get(benchmark)
        return {} if job is None or self.abandoned or self.is_outdated(job) else job.scores

    def score(self, by: str) -> float | None:
        """The current score named `benchmark/metric`, if there is one."""
        benchmark, _, metric = by.partition("/")
        return self.current_scores(benchmark).get(metric)


@dataclass
class RunView:
    root: Path  # the `_onsave` folder
    run: RunRecord
    entries: list[Entry]  # by step, then by time of saving
    damaged: list[str]  # a message for each record that could not be read
    benchmarks: dict[str, CurrentBenchmark] = field(default_factory=dict)

    @property
    def current(self) -> list[Entry]:
        """The save that counts for each step."""
        return [entry for entry in self.entries if not entry.superseded]

    @property
    def curve(self) -> list[Entry]:
        """The saves that led to the newest one."""
        return [entry for entry in self.entries if not entry.superseded and not entry.abandoned]

    @property
    def on_stale_branches(self) -> list[Entry]:
        """Superseded saves that are still on their branch, because the save that replaces them was skipped."""
        skipped = {entry.step for entry in self.in_state("skipped")}
        return [entry for entry in self.in_state("superseded") if entry.step in skipped and entry.push.commit]

    @property
    def unsent_states(self) -> list[Entry]:
        """Saves whose training state is pinned for `resume_from_hub`, oldest first."""
        pinned = [entry for entry in self.entries if entry.save.state_files and entry.state_pin.exists()]
        return sorted(pinned, key=lambda entry: entry.save.saved_at)

    def in_state(self, *states: CheckpointState) -> list[Entry]:
        return [entry for entry in self.entries if entry.state in states]

    def path_of(self, entry: Entry) -> Path | None:
        """The revision's folder, in the local store."""
        return self.root / entry.push.path if entry.push.path and entry.state == "published" else None


def mark_abandoned(entries: list[Entry]) -> None:
    """Find the saves that a rollback or a fresh start has left behind. `entries` are in the order of `RunView`."""
    own = [entry for entry in entries if not entry.push.foreign and entry.skip_kind is not SkipKind.NOT_OURS]
    if not own:
        return
    newest = max((entry.save for entry in own), key=lambda save: save.training)
    saved_again_at: dict[int, float] = {}  # by training: the last time that one of the steps so far was saved again
    for before, entry in zip([None, *own], own, strict=False):
        save = entry.save
        is_kept = save.training == newest.training or save.step <= newest.ancestors.get(str(save.training), -1)
        # A rollback within one training was made without onsave, or by a release that did not number them.
        is_rolled_back = save.saved_at < saved_again_at.get(save.training, 0)
        entry.abandoned = not entry.superseded and (is_rolled_back or not is_kept)
        if before and (before.step, before.save.training) == (save.step, save.training) and not before.save.skipped:
            saved_again_at[save.training] = max(save.saved_at, saved_again_at.get(save.training, 0))
