"""Runs the `notify` command for each event, at least once."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from tempfile import TemporaryFile

from onsave.base.logging import counted, logger
from onsave.ledger.events import Event
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import NotifyNote

TIME_LIMIT = 30  # seconds
_ATTEMPTS = 3
_SECONDS_BETWEEN_ATTEMPTS = 60


class Notifier:
    def __init__(self, ledger: Ledger, command: list[str]) -> None:
        self._ledger = ledger
        self._command = command
        self._events: list[Event] = []
        self._retry_at = 0.0

    def add(self, events: list[Event]) -> None:
        self._events += events

    def run(self, cwd: str, last_pass: bool) -> None:
        """New events go first, in order. A command that hangs ends the pass, so that it delays no exit for long."""
        if not (self._command and self._events):
            return
        note = self._ledger.notified.read() or NotifyNote()
        ids = [event["id"] for event in self._events]
        new = self._events[ids.index(note.last) + 1 if note.last in ids else 0 :]
        may_retry = last_pass or time.monotonic() >= self._retry_at
        again = [event for event in self._events if may_retry and event["id"] in note.failures]
        for number, event in enumerate([*new, *again]):
            error, failures = self._call(event, cwd), dict(note.failures)
            attempts = failures.pop(event["id"], 0) + 1
            if error:
                what_next = "It will be run again." if attempts < _ATTEMPTS else "That was its last attempt."
                logger.warning(f'notify failed for "{event["event"]}" at step {event["step"]}: {error} {what_next}')
                failures |= {event["id"]: attempts} if attempts < _ATTEMPTS else {}
                self._retry_at = time.monotonic() + _SECONDS_BETWEEN_ATTEMPTS
            note = replace(note, last=event["id"] if number < len(new) else note.last, failures=failures)
            self._ledger.notified.write(note)
            if isinstance(error, TimeoutError):
                if last_pass and (left := len(new[number + 1 :])):
                    logger.warning(f"notify has not been run for {counted(left, 'more event')}. `onsave sync` runs it.")
                return

    def _call(self, event: Event, cwd: str) -> OSError | None:
        """Files, not pipes: the command need not read its input, and may leave a process behind."""
        try:
            with TemporaryFile() as given, TemporaryFile() as output:
                given.write(json.dumps(event | {"output_dir": str(self._ledger.output_dir)}).encode() + b"\n")
                given.seek(0)
                environment = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
                process = subprocess.Popen(
                    self._command, stdin=given, stdout=output, stderr=output, cwd=cwd, env=environment, process_group=0
                )
                try:
                    status = process.wait(TIME_LIMIT)
                except subprocess.TimeoutExpired:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
                    return TimeoutError(f"it was stopped after {TIME_LIMIT} s.")
                output.seek(max(0, output.seek(0, os.SEEK_END) - 300))
                said = output.read().decode(errors="replace").strip()
        except OSError as error:
            return OSError(f"{error}.")
        return (
            OSError(f"it exited with status {status}{f', and printed {said!r}' if said else ''}.") if status else None
        )
