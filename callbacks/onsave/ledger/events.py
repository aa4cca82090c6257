"""The events of a run: which ones its records show, and the log in which the worker keeps those it has seen."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from onsave.base import versions
from onsave.base.files import DamagedFile, parse_json
from onsave.ledger.backlog import Backlog
from onsave.ledger.lease import Lease, lane_lease
from onsave.ledger.ledger import Ledger, id_of
from onsave.ledger.line_file import LineFile
from onsave.ledger.records import AVERAGES, RunRecord
from onsave.ledger.view import Entry, RunView

Event = dict[str, Any]  # JSON, as `notify` and callbacks get it
EVENTS = ("published", "scored", "regressed", "failed", "finished")
LANE = "events"  # the name of the lease under which the log is written


def event_at(entry: Entry, kind: str, identity: object, **fields: Any) -> Event:
    """Every process computes the same id. It begins with the id of the save."""
    name = f"{entry.save.save_id}/{entry.step}/{kind}/{id_of({'identity': identity})}"
    foreign = {} if entry.is_trained_here else {"foreign": True}
    return {"format": versions.EVENT, "event": kind, "step": entry.step, **fields, **foreign, "id": name}


def is_about(event: Event, saves: set[tuple[str, int]]) -> bool:
    """`saves` has the id and the step of each."""
    return (event["id"].partition("/")[0], event["step"]) in saves


def events_of(entry: Entry) -> Iterator[Event]:
    """What has happened to a save on the curve, and still holds."""
    push = entry.push
    if entry.state == "failed" or entry.is_lost:
        yield event_at(entry, "failed", entry.reason, benchmark=None, error=entry.reason)
    if push.commit:
        where = {"repo": push.repo, "revision": push.revision, "commit": push.commit}
        due = {"benchmarks": list(entry.jobs), AVERAGES: _due_averages(entry)}
        yield event_at(entry, "published", push.commit, **where, **due)
    for name, job in entry.job_records.items():
        if job.state == "failed":
            log = str(entry.job_log(job))
            yield event_at(entry, "failed", [name, job.attempt], benchmark=name, error=job.error, log=log)
    for name in entry.all_scores():
        yield scored_event(entry, name)


def scored_event(entry: Entry, benchmark: str) -> Event:
    scores = entry.current_scores(benchmark)
    errors = {metric: error for metric in scores if (error := entry.stderr(f"{benchmark}/{metric}")) is not None}
    if job := entry.scored_job(benchmark):
        attempt, definition = job.attempt, job.definition
    else:
        defined = {
            name: each.definition for name, each in entry.benchmarks.items() if name in entry.averaged_benchmarks
        }
        attempt, definition = 0, id_of({AVERAGES: entry.averages, "definitions": defined})
    identity = [benchmark, attempt, definition, scores]
    return event_at(entry, "scored", identity, benchmark=benchmark, scores=scores, stderr=errors, definition=definition)


def _due_averages(entry: Entry) -> list[str]:
    return [name for name, parts in entry.averages.items() if all(p.partition("/")[0] in entry.jobs for p in parts)]


def finished_events(ledger: Ledger, view: RunView) -> list[Event]:
    """While training goes on, the last step is that of an earlier start."""
    if not (view.has_ended and (backlog := Backlog(ledger, view)).is_over) or Lease(ledger.training_lease).is_held():
        return []
    last = ([entry for entry in view.curve if entry.is_trained_here] or view.curve)[-1]
    failures = len(backlog.failed) + len(backlog.lost) + len(backlog.failed_jobs)
    return [event_at(last, "finished", None, scores=last.all_scores(), failures=failures)]


def is_from_repo(event: Event, entry: Entry) -> bool:
    """Whether it happened on another disk, where `notify` has heard it."""
    if event["event"] == "scored":
        return entry.has_scores_from_repo(event["benchmark"])
    return event["event"] == "published" and entry.is_from_repo


def log_past_events(ledger: Ledger, run: RunRecord) -> None:
    """Call before writing `run`. If it adds `notify`, that must not hear what has happened but is not logged yet."""
    if not (run.settings.get("notify") and ledger.exists()) or ledger.read_run().settings.get("notify"):
        return
    with lane_lease(ledger.root, LANE):
        view, log = replace(ledger.read(), run=run), EventLog(ledger)
        log.read_new()
        events = [event for entry in view.curve for event in events_of(entry)] + finished_events(ledger, view)
        log.append([(event, False) for event in events if event["id"] not in log.ids])


class EventLog:
    """One line for each event. Only the holder of the events' lease appends to it."""

    def __init__(self, ledger: Ledger) -> None:
        self.ids: set[str] = set()  # of the events that `read_new` has returned
        self._path = ledger.root / "events.jsonl"
        self._file = LineFile(self._path)

    def append(self, events: list[tuple[Event, bool]]) -> None:
        """Each comes with whether `notify` is to hear it. The empty first line ends a line that a crash has cut off."""
        self._file.append("", *(json.dumps(event | {"notify": to_notify}) for event, to_notify in events))

    def read_new(self) -> list[tuple[Event, bool]]:
        """Each event once, with whether `notify` is to hear it."""
        found = []
        for line in filter(None, self._file.follow()[0]):
            with suppress(DamagedFile, KeyError):  # the worker then logs that event again
                event: Event = {"format": versions.EVENT} | parse_json(line.encode(), str(self._path), versions.EVENT)
                if event["id"] not in self.ids:
                    found.append((event, event.pop("notify")))
                    self.ids.add(event["id"])
        return found
