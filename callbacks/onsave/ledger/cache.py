"""Keeps a run's records in memory, and reads again only those that have changed.

The output folder may be on NFS or Lustre, where each open is a request to a metadata server that all users share.
"""

import copy
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

from onsave.base.errors import OnsaveError
from onsave.ledger import reading
from onsave.ledger.line_file import LineFile
from onsave.ledger.records import UNFINISHED, CurrentBenchmark, RunRecord
from onsave.ledger.view import Entry, RunView

_FAST_POLL, _SLOW_POLL = 0.05, 0.5  # seconds: directly after a change, and otherwise
_SWEEP_SECONDS = 30
_STEPS_PER_SWEEP = 2


class ChangeLog:
    """A file with one line for each record that was written: its step, or nothing if it belongs to the whole run.

    It is only a hint. A line is lost if the disk is full, if its writer is killed, or if two hosts append at
    the same moment on NFS.
    """

    def __init__(self, path: Path) -> None:
        self._file = LineFile(path)
        self._unwritten: list[str] = []
        self._wake_ups: SimpleQueue[None] = SimpleQueue()

    def add(self, step: int | None = None) -> None:
        line = "" if step is None else f"{step:09d}"
        try:
            self._file.append(line)
        except OSError:
            self._unwritten.append(line)
        self.wake()

    def wake(self) -> None:
        """End a `wait` early. A signal handler may call this."""
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def wait(self, seconds: float) -> None:
        with suppress(Empty):
            self._wake_ups.get(timeout=seconds)

    def new_lines(self) -> list[str] | None:
        """The lines since the last call. None at the first call, and if the file has been replaced."""
        own = [self._unwritten.pop() for _ in range(len(self._unwritten))]
        with suppress(OSError):
            lines, is_new = self._file.follow()
            return None if is_new else own + lines
        return own


@dataclass
class _Step:
    entries: list[Entry]
    damaged: list[str]


class RecordCache:
    """Any thread may use it. A sweep finds what the log has missed: soon in unfinished steps, slowly in the others."""

    def __init__(self, root: Path, changes: ChangeLog) -> None:
        self.version = 0  # rises when the records may have changed
        self._root = root
        self._changes = changes
        self._lock = threading.Lock()
        self._run: tuple[RunRecord, dict[str, CurrentBenchmark]] | None = None
        self._steps: dict[str, _Step] = {}  # by the name of the step's folder
        self._stale: set[str] | None = None  # the steps to read again; None means all
        self._unswept: list[str] = []
        self._changed_at = self._swept_at = time.monotonic()

    def poll(self) -> int:
        """Pause for a moment, look for changes, and return the version."""
        self._changes.wait(_FAST_POLL if time.monotonic() - self._changed_at < 0.5 else _SLOW_POLL)
        with self._lock:
            self._read_log()
            if time.monotonic() - self._swept_at > _SWEEP_SECONDS:
                with suppress(OSError, OnsaveError):  # `read` reports it
                    self._sweep()
        return self.version

    def read(self, *, everything: bool = False) -> RunView:
        """The caller gets entries of its own, which it may change."""
        with self._lock:
            self._read_log()
            self._run = self._run or self._read_run()
            if everything or self._stale is None:
                self._stale = self._steps.keys() | self._step_names()
            self._stale |= {name for name, step in self._steps.items() if _may_change_unlogged(step)}
            for name in list(self._stale):
                self._read_step(name)
                self._stale.remove(name)
            steps = [self._steps[name] for name in sorted(self._steps)]
            run, benchmarks = self._run
        entries = [_copy_of(entry) for step in steps for entry in step.entries]
        return reading.view_of(self._root, run, entries, [text for step in steps for text in step.damaged], benchmarks)

    def _read_log(self) -> None:
        lines = self._changes.new_lines()
        if lines is None:
            self._stale = self._run = None
        elif not lines:
            return
        elif self._stale is not None:
            self._stale.update(line for line in lines if line.isdecimal())
        if not all(line.isdecimal() for line in lines or ()):
            self._run = None
        self._note_change()

    def _sweep(self) -> None:
        self._swept_at, names = time.monotonic(), self._step_names()
        self._unswept = self._unswept or sorted(names)
        some = {self._unswept.pop() for _ in self._unswept[:_STEPS_PER_SWEEP]}
        some |= {name for name, step in self._steps.items() if any(map(_is_unfinished, step.entries))}
        for name in some | (names ^ self._steps.keys()):
            self._read_step(name)
        if (run := self._read_run()) != self._run:
            self._run = run
            self._note_change()

    def _read_run(self) -> tuple[RunRecord, dict[str, CurrentBenchmark]]:
        return reading.read_run(self._root), reading.read_current_benchmarks(self._root)

    def _step_names(self) -> set[str]:
        return {path.rpartition("/")[2] for path in reading.folders_in(str(self._root / reading.STEPS))}

    def _read_step(self, name: str) -> None:
        damaged: list[str] = []
        step = _Step(reading.read_step_folder(f"{self._root}/{reading.STEPS}/{name}", damaged), damaged)
        if step != self._steps.get(name, _Step([], [])):
            self._steps[name] = step
            self._note_change()

    def _note_change(self) -> None:
        self.version += 1
        self._changed_at = time.monotonic()


def _may_change_unlogged(step: _Step) -> bool:
    """A failure to read may be temporary, and no record is written when a training state is removed."""
    return bool(step.damaged) or any(entry.may_have_state_pin for entry in step.entries)


def _is_unfinished(entry: Entry) -> bool:
    return entry.state == "pending" or any(job.state in UNFINISHED for job in entry.job_records.values())


def _copy_of(entry: Entry) -> Entry:
    own = copy.copy(entry)
    own.job_records = dict(entry.job_records)
    return own
