"""The lane that writes to the store: each pinned checkpoint is exported, committed and verified.

`Publisher` makes one commit. `PublishLane` decides what is next, and what to do after a failure.
"""

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from onsave.base import versions
from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import (
    DamagedFile,
    files_in,
    read_json,
    remove_folder,
    remove_temporary_folders,
    replace_folder,
    sha256_of,
    whole_folder,
    write_json,
    write_text,
)
from onsave.base.logging import logger, redact
from onsave.checkpoints.pin import PinnedFiles, file_signature, first_changed_file
from onsave.export.model import export
from onsave.ledger.backlog import Backlog, state_to_send
from onsave.ledger.heartbeat import keep_beating
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import FrontPageNote, PushRecord, StateUpload
from onsave.ledger.view import Entry, RunView
from onsave.publish.model_card import parent_name, revision_card
from onsave.publish.ownership import origin_of, original_of, writable_head
from onsave.publish.retention import prune_revisions
from onsave.publish.score_card import FrontPage
from onsave.settings.run import Settings
from onsave.stores.manifest import Digest, Manifest, write_manifest
from onsave.stores.model_facts import describe_model
from onsave.stores.store import CARD, Head, Store, StoreRefused, StoreUnavailable, Upload

_EXPORTED = "exported.json"
_LONGEST_BACKOFF = 60
_ATTEMPTS_IN_A_ROW = 3  # then the next checkpoint has its turn
_MOST_FAILED_TRANSFERS = 3  # after this many in a row, exporting and uploading no longer count as progress
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)


class Publisher:
    def __init__(self, ledger: Ledger, settings: Settings, store: Store, run_id: str) -> None:
        self._ledger = ledger
        self._settings = settings
        self._store = store
        self._run_id = run_id
        self._hub_id_of = cache(store.hub_id_of)
        self._exported: Path | None = None  # the entry that this process exported last

    def publish(self, entry: Entry, on_progress: Callable[[], None]) -> PushRecord:
        branch = entry.save.revision
        head = writable_head(self._store, branch, self._ledger, self._settings, self._run_id)
        if head and head.manifest and head.manifest.run_id == self._run_id:
            # An earlier attempt may have made the commit, although its reply was lost or its process was killed.
            is_this_save = head.manifest.save_id == entry.save.save_id
            if is_this_save and not self._differences(branch, head.commit, head.manifest, on_progress):
                return self._published(entry, head.commit, head.manifest, self._store.model_facts(branch, head.commit))
            if head.manifest.saved_at > entry.save.saved_at:
                raise OnsaveError(f"{branch} already holds a later save of step {entry.step}.")
        folder, sha256 = self._export(entry, on_progress)
        # By its record and not by a listing: training removes the export if its own save needs the room.
        files = {name: folder / name for name in read_json(entry.staging / _EXPORTED, versions.EXPORT_RECORD)["files"]}
        facts = describe_model(folder, self._template(entry))
        source = (entry.pin, entry.save.files)
        commit, manifest = self._commit(entry, branch, head, files, sha256, source, on_progress)
        return replace(self._published(entry, commit, manifest, facts), export=self._keep_for_jobs(entry, folder))

    def _keep_for_jobs(self, entry: Entry, folder: Path) -> dict[str, list[int]]:
        if not (self._store.is_remote and entry.save.plans):
            return {}
        signatures = {name: file_signature(path)[:2] for name, path in files_in(folder).items()}
        if first_changed_file(entry.pin, entry.save.files):
            return {}
        replace_folder(folder, entry.export)
        return signatures

    def upload_state(self, entry: Entry, on_progress: Callable[[], None]) -> None:
        """For `resume_from_hub`: put the whole checkpoint, optimizer included, on the state branch."""
        branch = self._settings.state_branch
        head = writable_head(self._store, branch, self._ledger, self._settings, self._run_id)
        if not (head and head.manifest and head.manifest.save_id == entry.save.save_id):
            source = (entry.state_pin, entry.save.state_files)
            self._commit(entry, branch, head, files_in(entry.state_pin), {}, source, on_progress)
        with suppress(OnsaveError, OSError):  # the next upload tries again
            self._store.forget_history(branch)
        remove_folder(entry.state_pin)

    def _commit(
        self,
        entry: Entry,
        branch: str,
        parent: Head | None,
        files: dict[str, Path],
        sha256: dict[str, str],
        source: tuple[Path, PinnedFiles],
        on_progress: Callable[[], None],
    ) -> tuple[str, Manifest]:
        """Commit files that came from the pin `source`, and verify what the store then holds."""
        save, manifests = entry.save, []

        def make_manifest(digests: dict[str, Digest]) -> Manifest:
            _require_unchanged(*source)  # again: the files may have been rewritten while they were read
            manifest = Manifest(
                run_id=self._run_id,
                step=save.step,
                save_id=save.save_id,
                saved_at=save.saved_at,
                files=digests,
                training=save.training,
                ancestors=save.ancestors,
                origin=origin_of(self._ledger, self._run_id),
            )
            manifests.append(manifest)
            return manifests[-1]

        upload = Upload(files=files, sha256=sha256, make_manifest=make_manifest, on_progress=on_progress)
        commit = self._store.commit(branch, upload, parent)
        if differences := self._differences(branch, commit, manifests[-1], on_progress):
            self._exported = None
            raise StoreUnavailable(f"commit {commit[:8]} is not what was sent: {', '.join(differences)}")
        size = sum(digest.size for digest in manifests[-1].files.values())
        logger.debug(
            f"uploaded step {save.step} to {branch} in {self._store.location}: {size:,} bytes, commit {commit}"
        )
        return commit, manifests[-1]

    def _published(self, entry: Entry, commit: str, manifest: Manifest, facts: dict[str, Any]) -> PushRecord:
        write_manifest(entry.folder, manifest)  # our own copy: whoever edits a revision can edit its manifest too
        return replace(self._store.record_of(entry.save.revision, commit), model=facts, attempts=entry.push.attempts)

    def _export(self, entry: Entry, on_progress: Callable[[], None]) -> tuple[Path, dict[str, str]]:
        """Returns the model folder, and the checksums that are known. An earlier attempt's export is used again."""
        _require_unchanged(entry.pin, entry.save.files)
        model = parent_name(self._ledger.read_run(), entry.pin, self._template(entry))
        parent = self._hub_id_of(model) if model else None
        with keep_beating(on_progress):
            if (sha256 := self._earlier_export(entry)) is None:
                with whole_folder(entry.staging) as staging:
                    sha256 = export(
                        entry.pin,
                        folder := staging / "model",
                        base=self._template(entry),
                        dtype=self._settings.dtype,
                        max_shard_size=self._settings.max_shard_size,
                        link=not self._store.keeps_files,
                    )
                    write_text(folder / CARD, revision_card(folder, entry.save, self._run_id, parent))
                    for name, path in files_in(folder).items():
                        if name not in sha256 and path.stat().st_nlink == 1:  # a link is checked through its pin
                            sha256[name] = sha256_of(path)
                    write_json(
                        staging / _EXPORTED, {"files": list(files_in(folder)), "sha256": sha256}, versions.EXPORT_RECORD
                    )
        self._exported = entry.folder
        return entry.staging / "model", sha256

    def _earlier_export(self, entry: Entry) -> dict[str, str] | None:
        with suppress(OSError, DamagedFile, KeyError):
            record, files = (
                read_json(entry.staging / _EXPORTED, versions.EXPORT_RECORD),
                files_in(entry.staging / "model"),
            )
            # Another process's export is read once more: its machine may have crashed before it reached the disk.
            unchecked = {} if self._exported == entry.folder else record["sha256"]
            if list(files) == record["files"] and all(sha256_of(files[name]) == unchecked[name] for name in unchecked):
                return record["sha256"]
        return None

    def _template(self, entry: Entry) -> Path | None:
        return next((path for path in (entry.template, self._ledger.template) if path.is_dir()), None)

    def _differences(self, branch: str, commit: str, manifest: Manifest, on_progress: Callable[[], None]) -> list[str]:
        return manifest.differences(self._store.digests(branch, commit, on_progress=on_progress))


def _require_unchanged(pin: Path, pinned: PinnedFiles) -> None:
    if not pinned:
        raise OnsaveError("its files are no longer on disk.")
    if name := first_changed_file(pin, pinned):
        raise OnsaveError(f"{name} was changed or removed after it was saved, so this step's files cannot be trusted.")


class PublishLane:
    name = "uploads"
    label = "publishing"

    def __init__(self, ledger: Ledger, settings: Settings, store: Store) -> None:
        self._ledger = ledger
        self._settings = settings
        self._store = store
        self._publisher = Publisher(ledger, settings, store, ledger.read_run().run_id)
        self._front_page = FrontPage(ledger, settings, store)
        self._not_before = self._retry_policies_at = 0.0
        self._failures = self._failed_transfers = self._system_errors = 0
        self._moved_bytes = False
        self._is_copy = store.is_remote and original_of(ledger) is not None
        self._cleaned: set[Path] = set()
        self._is_first_pass = True

    def advance(self, view: RunView, last_pass: bool) -> None:
        if time.monotonic() < self._not_before or time.time() < Backlog(self._ledger, view).not_before:
            return
        self._clean_up(view)
        # The training state goes first, because a restart on an empty disk needs it. After a failure it goes last.
        state_first = not (self._ledger.state_upload.read() or StateUpload()).error
        if state_first:
            self._upload_state(view)
        refused_before = view.in_state("failed")
        pending = view.in_state("pending")
        for entry in sorted(pending, key=_turn):
            if time.monotonic() < self._not_before:
                return
            self._keep_only_export_of(entry, pending)
            self._publish(entry)
            if entry.state == "published":  # so the token and the quota are fine again
                mark_pending(self._ledger, [other for other in refused_before if other.push.blocked])
        if not state_first:
            self._upload_state(view)
        if last_pass or time.monotonic() >= self._retry_policies_at:
            self._apply_policies(view, last_pass)

    def _clean_up(self, view: RunView) -> None:
        """Remove the working files that are no longer needed, also those that a killed process left."""
        for entry in view.in_state("published", "superseded"):
            if entry.folder not in self._cleaned:
                _unpin(entry)
                self._cleaned.add(entry.folder)
        if self._is_first_pass or view.in_state("pending"):  # a commit that was cut short leaves its save pending
            remove_temporary_folders(self._ledger.revisions)
        self._is_first_pass = False

    def _keep_only_export_of(self, entry: Entry, pending: list[Entry]) -> None:
        """Each export may be a full copy of the weights."""
        for other in pending:
            if other is not entry and other.push.attempts and other.state == "pending":
                remove_folder(other.staging)

    def _publish(self, entry: Entry) -> None:
        newest = self._ledger.read_step(entry.step)[-1]  # the uploads before this one may have taken hours
        if newest.folder != entry.folder or newest.state != "pending":
            return
        self._ledger.write_push(entry, replace(newest.push, attempts=newest.push.attempts + 1, retry_at=0))
        error = self._attempt(lambda: self._ledger.write_push(entry, self._publisher.publish(entry, self._on_bytes)))
        if error is None:
            _unpin(entry)
        elif not any(
            now.push == entry.push for now in self._ledger.read_step(entry.step) if now.folder == entry.folder
        ):
            logger.debug(f"another process has taken over step {entry.step}, so this error is not recorded: {error}")
        elif isinstance(error, StoreUnavailable):
            if entry.push.error != str(error):
                logger.warning(f"step {entry.step} is not published yet: {error}. It is kept, and will be tried again.")
            self._ledger.write_push(entry, replace(entry.push, error=str(error), retry_at=_retry_at(error)))
        else:
            logger.error(f"step {entry.step} could not be published: {error}")
            blocked = isinstance(error, StoreRefused)
            self._ledger.write_push(entry, replace(entry.push, state="failed", error=str(error), blocked=blocked))
            remove_folder(entry.staging)

    def _upload_state(self, view: RunView) -> None:
        entry = state_to_send(self._ledger, view)
        if entry is None or time.monotonic() < self._not_before:
            return
        for older in view.unsent_states:
            if older.save.saved_at < entry.save.saved_at:
                remove_folder(older.state_pin)
                logger.debug(f"dropped the training state of step {older.step}, because a newer one is saved")
        self._ledger.state_upload.write(StateUpload(sending=entry.save.save_id))
        error = self._attempt(lambda: self._publisher.upload_state(entry, self._on_bytes))
        if error is None:
            self._ledger.state_upload.remove()
        else:
            logger.warning(f"the training state of step {entry.step} is not on the Hub: {error}")
            failed = None if isinstance(error, StoreUnavailable) else entry.save.save_id
            self._ledger.state_upload.write(StateUpload(failed=failed, error=str(error), retry_at=_retry_at(error)))

    def _apply_policies(self, view: RunView, last_pass: bool) -> None:
        outage = None
        try:
            if not self._is_copy:  # a copy's branches are the original's, whose records decide
                self._front_page.update(view, last_pass)
                prune_revisions(self._ledger, view, self._settings, self._store)
        except OnsaveError as error:
            logger.warning(f"the score card, best branch or keep_revisions could not be brought up to date: {error}")
            self._retry_policies_at = time.monotonic() + max(300, getattr(error, "retry_after", 0))
            outage = error if isinstance(error, StoreUnavailable) else None
        note = self._ledger.front_page.read() or FrontPageNote()
        if outage:
            self._ledger.front_page.write(replace(note, put_off=str(outage), retry_at=_retry_at(outage)))
        elif note.put_off:
            self._ledger.front_page.write(replace(note, put_off=None, retry_at=0))

    def _attempt(self, work: Callable[[], None]) -> OnsaveError | None:
        """Do the work, and return why it failed. After a temporary failure, the lane backs off."""
        self._moved_bytes = False
        try:
            work()
        except Exception as raised:
            if not isinstance(raised, OnsaveError):
                logger.debug("unexpected error while publishing", exc_info=True)
            error = self._classify(raised)
            if isinstance(error, StoreUnavailable):
                self._failures += 1
                self._failed_transfers += self._moved_bytes
                backoff = min(2 ** (self._failures - 2), _LONGEST_BACKOFF)
                self._not_before = time.monotonic() + max(backoff, error.retry_after)
            return error
        self._failures = self._failed_transfers = self._system_errors = 0
        self._ledger.progress.beat()
        return None

    def _classify(self, error: Exception) -> OnsaveError:
        """A full or failing disk is waited out. Other errors of the system get a few attempts, and bugs get none."""
        cause = error if isinstance(error, OSError) else error.__cause__
        if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
            return StoreUnavailable(f"the disk failed: {cause}")
        if isinstance(error, BadInput) and "--base" in str(error) and self._ledger.read_run().external:
            return BadInput(f"{error} For `onsave bench`, model_name_or_path in the recipe takes the place of --base.")
        if isinstance(error, OnsaveError):
            return error
        message = redact(f"{type(error).__name__}: {error}")
        if isinstance(error, OSError):
            self._system_errors += 1
            if self._system_errors % _ATTEMPTS_IN_A_ROW:
                return StoreUnavailable(message)
        return OnsaveError(f"{message}. The traceback is in {self._ledger.worker_log}")

    def _on_bytes(self) -> None:
        self._moved_bytes = True
        if self._failed_transfers < _MOST_FAILED_TRANSFERS:
            self._ledger.progress.beat_throttled()


def mark_pending(ledger: Ledger, entries: list[Entry]) -> None:
    """Queue failed checkpoints for another attempt."""
    for entry in entries:
        ledger.write_push(entry, replace(entry.push, state="pending", blocked=False))


def _unpin(entry: Entry) -> None:
    for folder in (entry.pin, entry.template, entry.staging):
        remove_folder(folder)
    remove_temporary_folders(entry.folder)


def _turn(entry: Entry) -> tuple[bool, int]:
    """Checkpoints that keep failing go last, so that they do not block the others. A wait is not their fault.

    Each change of turn costs an export, so the turns get longer.
    """
    return not entry.push.retry_at, (entry.push.attempts // _ATTEMPTS_IN_A_ROW).bit_length()


def _retry_at(error: OnsaveError) -> float:
    return time.time() + error.retry_after if isinstance(error, StoreUnavailable) and error.retry_after else 0
