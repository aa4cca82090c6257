"""The records of a run. Each is one small JSON file with one writer."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

CheckpointState = Literal["pending", "published", "failed", "skipped", "superseded", "pruned"]
JobState = Literal["pending", "submitted", "running", "done", "failed", "cancelled"]
IN_FLIGHT = ("submitted", "running")
UNFINISHED = ("pending", *IN_FLIGHT)
AVERAGES = "averages"  # in the name of a score, this stands in the place of a benchmark
MANY_TRUNCATED = 0.1  # from this share of cut-off answers on, the user is told


class SkipKind(StrEnum):
    OFF_CADENCE = "off_cadence"  # `publish_every` leaves this step out
    NOT_OURS = "not_ours"  # the checkpoint was in the output folder before the run began
    ERROR = "error"  # the user wanted it published, but there was no room or it could not be pinned


@dataclass(frozen=True)
class Skip:
    """Why a checkpoint will not be published."""

    kind: SkipKind
    reason: str


NOT_OURS = Skip(SkipKind.NOT_OURS, "it was in the output folder before this run began")


def off_cadence(every: int | None) -> Skip:
    return Skip(SkipKind.OFF_CADENCE, f"publish_every is {every}")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """Written by training at each start: all that another process needs to finish its work."""

    run_id: str
    settings: dict[str, Any]  # `Settings.stored()`, with the scheduler and the benchmarks resolved
    cwd: str  # where jobs run
    trackers: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> how to reach its run
    output_dir: str = ""  # where the folder was at that start, which tells a copy from the original
    records_since: float = 0  # if the output folder was removed during training: when the records began again
    training: int = 0  # for new saves: see `SaveRecord`
    ancestors: dict[str, int] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)  # the model's name and how it is trained, without secrets
    external: bool = False  # training runs without onsave, and `onsave bench` wrote this record


@dataclass(frozen=True, kw_only=True)
class SaveRecord:
    """Written when a checkpoint is pinned."""

    step: int
    save_id: str
    saved_at: float  # of two saves of one step, the later counts
    revision: str = ""  # the branch that it goes to
    files: dict[str, list[int]] = field(default_factory=dict)  # pinned name -> size, mtime in ns, inode
    state_files: dict[str, list[int]] = field(default_factory=dict)  # the same, for `resume_from_hub`
    plans: dict[str, str] = field(default_factory=dict)  # benchmark that is due -> id of its plan
    last: bool = False  # training ended here
    skipped: Skip | None = None
    adopted: bool = False  # found on disk, and not recorded when it was saved
    # A rollback or a fresh start begins a new training, with the next number. A resume from the newest step does not.
    training: int = 0
    ancestors: dict[str, int] = field(default_factory=dict)  # earlier training -> the last step that this one keeps
    tokens: int | None = None
    epoch: float | None = None
    loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class PushRecord:
    """Written by whoever publishes the checkpoint."""

    state: Literal["pending", "published", "failed", "pruned"] = "pending"
    store: str = ""  # its name in `stores/registry.py`; the Hub and the local store leave it empty
    repo: str | None = None  # the value of the setting that selects the store; None in the local store
    revision: str | None = None  # the branch
    commit: str | None = None
    url: str | None = None  # the commit's page on the Hub
    path: str | None = None  # the folder in the local store, relative to `_onsave/`
    model: dict[str, Any] = field(default_factory=dict)  # facts about the model, from which jobs get their GPU count
    export: dict[str, list[int]] = field(default_factory=dict)  # the files kept for jobs -> size, mtime in ns
    error: str | None = None
    attempts: int = 0
    retry_at: float = 0  # the time until which the store has asked us to wait
    blocked: bool = False  # the token or the quota has to be fixed first
    foreign: bool = False  # given to `onsave bench --model`, so not ours to verify or prune


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """Written by the process that submits and collects the job: once before submitting, then at each change."""

    benchmark: str
    plan: str = ""
    definition: str = ""  # a digest of all that decides the score
    commit: str = ""
    state: JobState = "pending"
    scheduler: str = ""
    name: str = ""  # the job's name in the scheduler, and of its folder
    attempt: int = 0
    losses: int = 0  # attempts lost to node failure or preemption
    job_id: str | None = None
    waits_for: str | None = None  # why the scheduler has not started it
    unanswered_at: float = 0  # when a submission got no answer, so that the job may still appear
    reads_export: bool = False  # it was given the export on the shared disk
    truncated: float = 0  # the share of answers that were cut off at the token limit
    failed_submissions: int = 0  # those that the scheduler answered with an error that onsave does not know
    scores: dict[str, float] = field(default_factory=dict)
    stderr: dict[str, float] = field(default_factory=dict)  # standard errors, by metric
    error: str | None = None
    log_tail: str | None = None
    cancelling: bool = False  # the user has cancelled it, and its scheduler may not know yet
    previous: dict[str, Any] = field(default_factory=dict)  # the finished record that this one is to replace


@dataclass(frozen=True, kw_only=True)
class CurrentBenchmark:
    """The definition that counts for a benchmark's name. Each start of training and `onsave bench` write it."""

    benchmark: str
    plan: str
    definition: str
    cancelled: bool = False  # `onsave cancel` has dropped it from the run, so new checkpoints get no job for it


@dataclass(frozen=True)
class DueJob:
    """A benchmark that a save asks for, and that has no job record yet. It counts as a pending job."""

    benchmark: str
    plan: str

    def first_record(self) -> JobRecord:
        return JobRecord(benchmark=self.benchmark, plan=self.plan)


# Notes describe the run as a whole. Any of them can be lost without harm.


@dataclass(frozen=True, kw_only=True)
class FinalModelRequest:
    """Asks for a checkpoint to be exported into the output folder. It is removed once that is done."""

    checkpoint: str  # the folder's name
    after: int = 0  # when training ended, in ns by the file system's clock
    held: bool = False
    error: str | None = None

    @property
    def state(self) -> Literal["held", "ready", "failed"]:
        """It is held while the training script runs, and ready when the script ends or `onsave sync` is run."""
        return "failed" if self.error is not None else "held" if self.held else "ready"


@dataclass(frozen=True, kw_only=True)
class StateUpload:
    """How the upload of the training state is going, for `resume_from_hub`."""

    sending: str | None = None  # the id of the save that is being uploaded
    failed: str | None = None  # the id of a save that is not tried again until the next start or sync
    error: str | None = None
    retry_at: float = 0


@dataclass(frozen=True, kw_only=True)
class WorkerNote:
    """What training and its worker tell each other."""

    owner: str | None = None  # a random id; a worker that was started with another one exits
    pid: int | None = None
    draining: bool = False  # no more checkpoints will come
    all_jobs: bool = False  # training waits for every job, also for those that run elsewhere
    stays: bool = False  # set by the worker: training need not wait, and it submits the jobs over `max_jobs` later


@dataclass(frozen=True, kw_only=True)
class Activity:
    """Written every few seconds by a process that is doing the run's work."""

    host: str
    pid: int
    at: float


@dataclass(frozen=True, kw_only=True)
class FrontPageNote:
    """What was last written to the store, so that an unchanged value costs no call."""

    best: str | None = None  # the commit that the best branch points at
    card: str | None = None  # a digest of the score table
    put_off: str | None = None  # the temporary failure that holds up these two, or `keep_revisions`
    retry_at: float = 0  # the time until which the store has asked us to wait


@dataclass(frozen=True, kw_only=True)
class NotifyNote:
    """How far the `notify` command has come in the log of events."""

    last: str = ""  # the id of the last event that it was run for
    failed: list[str] = field(default_factory=list)  # the ids of the events to be tried again
