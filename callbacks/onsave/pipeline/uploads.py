"""The lane that writes to the store."""

import errno
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.base.files import remove_folder, remove_temporary_folders
from onsave.base.logging import logger, redact
from onsave.ledger.ledger import Ledger
from onsave.ledger.view import Entry, RunView
from onsave.pipeline.backlog import STATE_NOTE, state_to_send
from onsave.pipeline.publish import Publisher
from onsave.pipeline.retention import prune_revisions
from onsave.pipeline.showcase import Showcase
from onsave.pipeline.training_state import upload_state
from onsave.settings.run import Settings
from onsave.stores.open import open_hub
from onsave.stores.store import Store, StoreRefused, StoreUnavailable

_LONGEST_BACKOFF = 60
_FRUITLESS_UPLOADS = 3  # after this many failures, exporting and sending no longer counts as progress


class Uploads:
    name = "uploads"

    def __init__(self, ledger: Ledger, settings: Settings, store: Store) -> None:
        self._ledger = ledger
        self._settings = settings
        self._store = store
        self._publisher = Publisher(ledger, settings, store, ledger.read_run().run_id)
        self._showcase = Showcase(ledger, settings, store, self._publisher)
        self._not_before = self._no_tidying_before = 0.0
        self._failures = self._fruitless = 0
        self._moved_bytes = False
        self._swept: set[Path] = set()

    def advance(self, view: RunView, last_pass: bool) -> None:
        if time.monotonic() < self._not_before:
            return
        self._sweep(view)
        # The state goes first, since a new disk needs it to know the run. Once it has failed, it must wait its turn.
        state_first = not self._ledger.read_note(STATE_NOTE).get("error")
        if state_first:
            self._upload_state(view)
        refused_before = view.in_state("failed")
        # Those that keep failing go to the back, so that they hold up no other.
        for entry in sorted(view.in_state("pending"), key=lambda entry: entry.push.attempts):
            if time.monotonic() < self._not_before:
                return
            self._publish(entry)
            if entry.state == "published":  # so the token and the quota are in order again
                reopen(self._ledger, [other for other in refused_before if other.push.blocked])
        if not state_first:
            self._upload_state(view)
        if last_pass or time.monotonic() >= self._no_tidying_before:
            self._tidy(view, last_pass)

    def _sweep(self, view: RunView) -> None:
        """Remove the working files that are no longer needed, also those that a killed process left."""
        for entry in view.in_state("published", "superseded"):
            if entry.folder not in self._swept:
                _unpin(entry)
                self._swept.add(entry.folder)
        remove_temporary_folders(self._ledger.revisions)

    def _publish(self, entry: Entry) -> None:
        newest = self._ledger.read_step(entry.step)[-1]  # the uploads before this one may have taken hours
        if newest.folder != entry.folder or newest.state != "pending":
            return
        self._ledger.write_push(entry, replace(entry.push, attempts=entry.push.attempts + 1))
        error = self._attempt(lambda: self._ledger.write_push(entry, self._publisher.publish(entry, self._on_bytes)))
        if error is None:
            _unpin(entry)
        elif isinstance(error, StoreUnavailable):
            if entry.push.error != str(error):
                logger.warning(f"step {entry.step} is not published yet: {error}. It is kept, and will be tried again.")
            self._ledger.write_push(entry, replace(entry.push, error=str(error)))
        else:
            logger.error(f"step {entry.step} could not be published: {error}")
            blocked = isinstance(error, StoreRefused)
            self._ledger.write_push(entry, replace(entry.push, state="failed", error=str(error), blocked=blocked))

    def _upload_state(self, view: RunView) -> None:
        entry = state_to_send(self._ledger, view)
        if entry is None or time.monotonic() < self._not_before:
            return
        for older in view.unsent_states:
            if older.save.saved_at < entry.save.saved_at:
                remove_folder(older.state_pin)
        self._ledger.write_note(STATE_NOTE, {"sending": entry.save.save_id})
        hub = open_hub(self._settings)
        error = self._attempt(lambda: upload_state(entry, self._settings, self._publisher, hub, self._on_bytes))
        if error is None:
            self._ledger.write_note(STATE_NOTE, None)
        else:
            logger.warning(f"the training state of step {entry.step} is not on the Hub: {error}")
            failed = None if isinstance(error, StoreUnavailable) else entry.save.save_id
            self._ledger.write_note(STATE_NOTE, {"failed": failed, "error": str(error)})

    def _tidy(self, view: RunView, last_pass: bool) -> None:
        try:
            self._showcase.update(view, last_pass)
            prune_revisions(self._ledger, view, self._settings, self._store)
        except OnsaveError as error:
            logger.warning(f"the score card, best branch or keep_revisions could not be brought up to date: {error}")
            self._no_tidying_before = time.monotonic() + max(300, getattr(error, "retry_after", 0))

    def _attempt(self, work: Callable[[], None]) -> OnsaveError | None:
        """Do the work, and return why it failed. After a failure that may pass, the lane rests."""
        self._moved_bytes = False
        try:
            work()
        except Exception as raised:
            error = _sorted(raised)
            if isinstance(error, StoreUnavailable):
                self._failures += 1
                self._fruitless += self._moved_bytes
                backoff = min(2 ** (self._failures - 2), _LONGEST_BACKOFF)
                self._not_before = time.monotonic() + max(backoff, error.retry_after)
            return error
        self._failures = self._fruitless = 0
        self._ledger.progress.beat()
        return None

    def _on_bytes(self) -> None:
        self._moved_bytes = True
        if self._fruitless < _FRUITLESS_UPLOADS:
            self._ledger.progress.murmur()


def reopen(ledger: Ledger, entries: list[Entry]) -> None:
    """Have failed checkpoints tried again."""
    for entry in entries:
        ledger.write_push(entry, replace(entry.push, state="pending", blocked=False))


def _unpin(entry: Entry) -> None:
    for folder in (entry.pin, entry.template, entry.staging):
        remove_folder(folder)
    remove_temporary_folders(entry.folder)


def _sorted(error: Exception) -> OnsaveError:
    cause = error if isinstance(error, OSError) else error.__cause__
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE):
        return StoreUnavailable(f"the disk failed: {cause}")
    return error if isinstance(error, OnsaveError) else OnsaveError(redact(f"{type(error).__name__}: {error}"))
