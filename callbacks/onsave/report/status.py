"""The output of `onsave status`: a run step by step, as JSON or as a table."""

from collections.abc import Iterator
from typing import Any, Literal

from onsave.base import versions
from onsave.base.schedulers import backend_of
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import MANY_TRUNCATED, JobRecord
from onsave.ledger.view import Entry, RunView
from onsave.report.text import printable

_METRICS_SHOWN = 3
_TRAINING = {
    "running": "Training is running.",
    "ended": "Training has ended.",
    "stopped": "Training is not running, and has not reached its last step.",
    "unknown": "Training does not use onsave, and has not saved its last step.",
}
_WORKER = {"running": "A worker is running.", "stopped": "No worker is running."}


def as_json(view: RunView) -> dict[str, Any]:
    checkpoints = [_checkpoint(view, entry) for entry in view.entries]
    return {
        "format": versions.OUTPUT,
        "run_id": view.run.run_id,
        "training": training_state(view),
        "worker": _worker_state(view),
        "checkpoints": checkpoints,
        "damaged": view.damaged,
    }


def training_state(view: RunView) -> Literal["running", "ended", "stopped", "unknown"]:
    """Training holds a lease for as long as its process lives. One without onsave shows only its last checkpoint."""
    if (lease := Ledger(view.root.parent).training_lease).exists():
        from onsave.ledger.lease import Lease  # slow to import

        if Lease(lease).is_held():
            return "running"
    return "ended" if view.has_ended else "unknown" if view.run.external else "stopped"


def _worker_state(view: RunView) -> Literal["running", "stopped"]:
    return "running" if Ledger(view.root.parent).is_worked_on() else "stopped"


def as_lines(view: RunView) -> Iterator[str]:
    """Columns are padded here, because rich takes seconds to lay out thousands of rows."""
    names = sorted({name for entry in view.entries for name in entry.jobs})
    rows = [["step", "state", "revision", "commit", *names]]
    for entry in view.entries:
        jobs = [_job_cell(entry, entry.jobs.get(name)) for name in names]
        state = f"{entry.state}, abandoned" if entry.abandoned else entry.state
        rows.append([str(entry.step), state, entry.save.revision, (entry.push.commit or "")[:8], *jobs])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].rjust(widths[0]), *map(str.ljust, row[1:], widths[1:])]).rstrip() for row in rows]
    lines += ["", f"{_TRAINING[training_state(view)]} {_WORKER[_worker_state(view)]}"]
    if dropped := [name for name, current in view.benchmarks.items() if current.cancelled]:
        lines.append(f"Dropped by onsave cancel: {', '.join(dropped)}.")
    for line in (*lines, *_explanations(view)):
        yield printable(line)


def _checkpoint(view: RunView, entry: Entry) -> dict[str, Any]:
    path = view.path_of(entry)
    return {
        "step": entry.step,
        "state": entry.state,
        "repo": entry.push.repo or (None if entry.push.commit else view.run.settings.get("hub_model_id")),
        "revision": entry.save.revision,
        "commit": entry.push.commit,
        "path": str(path) if path else None,
        "error": entry.reason,
        "last": entry.save.last,
        "abandoned": entry.abandoned,
        "benchmarks": {name: _job(entry, job) for name, job in entry.jobs.items()},
    }


def _job(entry: Entry, job: JobRecord) -> dict[str, Any]:
    return {
        "state": job.state,
        "job_id": job.job_id,
        "waits_for": job.waits_for,
        "scores": job.scores or job.previous.get("scores", {}),
        "stderr": job.stderr or job.previous.get("stderr", {}),
        "truncated": job.truncated,
        "outdated": bool(entry.outdated_scores(job)),
        "error": job.error,
        "log": f"{entry.folder}/jobs/{job.name}/log.txt" if job.name else None,
        "log_tail": job.log_tail,
    }


def _job_cell(entry: Entry, job: JobRecord | None) -> str:
    if job is None:
        return ""
    outdated = f"outdated: {_scores_text(old)}" if (old := entry.outdated_scores(job)) else ""
    if job.state == "done":
        cut_off = f" ({job.truncated:.0%} cut off)" if job.truncated >= MANY_TRUNCATED else ""
        return outdated or _scores_text(job.scores) + cut_off
    shown = [job.job_id, job.waits_for] if backend_of(job.scheduler).shows_job_ids else []
    earlier = f"so far: {_scores_text(done.scores)}" if (done := entry.scored_job(job.benchmark)) else ""
    details = ", ".join(filter(None, [*shown, "cancelling" if job.cancelling else "", outdated, earlier]))
    return f"{job.state} ({details})" if details else job.state


def _scores_text(scores: dict[str, float]) -> str:
    texts = [f"{metric} {value:.4g}" for metric, value in scores.items()]
    return ", ".join(texts if len(texts) <= _METRICS_SHOWN else [*texts[:_METRICS_SHOWN], "..."])


def _explanations(view: RunView) -> Iterator[str]:
    for entry in view.current:
        if entry.reason and not entry.is_off_cadence:
            yield from f"\nstep {entry.step}, {entry.state}: {entry.reason}".splitlines()
        for job in entry.jobs.values():
            if job.error:
                yield from f"\nstep {entry.step}, {job.benchmark} {job.state}: {job.error}".splitlines()
            if job.log_tail:
                yield f"  the end of {entry.job_log(job)}:"
                yield from (f"  | {line}" for line in job.log_tail.splitlines())
