"""The records of a run. Each is one small JSON file with one writer."""

from dataclasses import dataclass, field
from typing import Any, Literal

CheckpointState = Literal["pending", "published", "failed", "skipped", "superseded", "pruned"]
JobState = Literal["pending", "submitted", "running", "done", "failed", "cancelled"]
IN_FLIGHT = ("submitted", "running")
UNFINISHED = ("pending", *IN_FLIGHT)

# How the reasons begin for which a checkpoint is skipped on purpose.
OFF_CADENCE = "publish_every"
NOT_OURS = "it was in the output folder before this run began"


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """Written by training at each start: all that another process needs to carry on its work."""

    run_id: str
    settings: dict[str, Any]  # `Settings.stored()`, with the scheduler and the benchmarks resolved
    cwd: str  # where jobs run
    trackers: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> how to reach its run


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
    skipped: str | None = None  # why it will not be published


@dataclass(frozen=True, kw_only=True)
class PushRecord:
    """Written by whoever publishes the checkpoint."""

    state: Literal["pending", "published", "failed", "pruned"] = "pending"
    repo: str | None = None  # None in the local store
    revision: str | None = None  # the branch
    commit: str | None = None
    url: str | None = None  # the commit's page on the Hub
    path: str | None = None  # the folder in the local store, relative to `_onsave/`
    model: dict[str, Any] = field(default_factory=dict)  # what benchmarks are sized by
    error: str | None = None
    attempts: int = 0
    blocked: bool = False  # the token or the quota has to be mended first
    foreign: bool = False  # given to `onsave bench --model`, so not ours to verify or prune


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """Written by whoever submits and collects the job: first the intent, then what became of it."""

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
    unanswered_at: float = 0  # when a submission got no answer, and so may yet show up
    scores: dict[str, float] = field(default_factory=dict)
    stderr: dict[str, float] = field(default_factory=dict)  # standard errors, by metric
    error: str | None = None
    log_tail: str | None = None
