"""Turns one pinned checkpoint into one verified commit."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from onsave.base.errors import OnsaveError
from onsave.base.files import files_in, remove_folder, write_text
from onsave.benchmarks.revision import describe_hub_model, describe_model
from onsave.checkpoints.export import export
from onsave.checkpoints.pin import Pinned, altered
from onsave.ledger.ledger import Ledger
from onsave.ledger.pulse import beating
from onsave.ledger.records import PushRecord
from onsave.ledger.view import Entry
from onsave.pipeline.cards import revision_card
from onsave.pipeline.identity import clash_message, is_foreign
from onsave.settings.run import Settings
from onsave.stores.manifest import MANIFEST, Digest, Manifest
from onsave.stores.store import Head, Store, StoreUnavailable, Upload


class Publisher:
    def __init__(self, ledger: Ledger, settings: Settings, store: Store, run_id: str) -> None:
        self._ledger = ledger
        self._settings = settings
        self._store = store
        self._run_id = run_id

    def publish(self, entry: Entry, on_progress: Callable[[], None]) -> PushRecord:
        branch = entry.save.revision
        head = self.claim(branch)
        if head and head.manifest and head.manifest.run_id == self._run_id:
            # An earlier attempt may have landed although its reply was lost, or its process was killed.
            if head.manifest.save_id == entry.save.save_id and not self._differences(
                branch, head.commit, head.manifest
            ):
                return self.record_of(entry, head.commit, head.manifest, self._describe(branch, head.commit))
            if head.manifest.saved_at > entry.save.saved_at:
                raise OnsaveError(f"{branch} already holds a later save of step {entry.step}.")
        try:
            folder, sha256 = self._stage(entry, on_progress)
            facts = describe_model(folder, self._template(entry))
            commit, manifest = self.send(
                entry, branch, head, files_in(folder), sha256, (entry.pin, entry.save.files), on_progress
            )
        finally:
            remove_folder(entry.staging)
        return self.record_of(entry, commit, manifest, facts)

    def claim(self, branch: str) -> Head | None:
        """The branch's head, provided that this run may write to it."""
        head = self._store.head(branch)
        if head and not self._settings.overwrite_hub_revision and is_foreign(head, self._run_id):
            raise OnsaveError(clash_message([branch]))
        return head

    def send(
        self,
        entry: Entry,
        branch: str,
        parent: Head | None,
        files: dict[str, Path],
        sha256: dict[str, str],
        source: tuple[Path, Pinned],
        on_progress: Callable[[], None],
    ) -> tuple[str, Manifest]:
        """Commit files that came from the pin `source`, and check what the store then holds."""
        save, sealed = entry.save, []

        def seal(digests: dict[str, Digest]) -> Manifest:
            _require_intact(*source)  # again: the files may have been rewritten while they were read
            sealed.append(
                Manifest(
                    run_id=self._run_id, step=save.step, save_id=save.save_id, saved_at=save.saved_at, files=digests
                )
            )
            return sealed[-1]

        upload = Upload(files=files, sha256=sha256, seal=seal, on_progress=on_progress)
        commit = self._store.commit(branch, upload, parent)
        if differences := self._differences(branch, commit, sealed[-1]):
            raise StoreUnavailable(f"commit {commit[:8]} is not what was sent: {', '.join(differences)}")
        return commit, sealed[-1]

    def record_of(self, entry: Entry, commit: str, manifest: Manifest, facts: dict[str, Any]) -> PushRecord:
        # Our own copy: whoever edits a revision can edit the manifest in it too.
        write_text(entry.folder / MANIFEST, manifest.encode().decode())
        address = self._store.address(entry.save.revision, commit)
        return PushRecord(
            state="published",
            repo=address.repo,
            revision=entry.save.revision,
            commit=commit,
            url=address.url,
            path=str(address.folder.relative_to(self._ledger.root)) if address.folder else None,
            model=facts,
            attempts=entry.push.attempts,
        )

    def _stage(self, entry: Entry, on_progress: Callable[[], None]) -> tuple[Path, dict[str, str]]:
        _require_intact(entry.pin, entry.save.files)
        remove_folder(entry.staging)
        folder = entry.staging / "model"
        entry.staging.mkdir()
        with beating(on_progress):
            sha256 = export(
                entry.pin,
                folder,
                base=self._template(entry),
                dtype=self._settings.dtype,
                max_shard_size=self._settings.max_shard_size,
                link=not self._store.shares_files,
            )
        write_text(folder / "README.md", revision_card(folder, entry.save, self._run_id))
        return folder, sha256

    def _template(self, entry: Entry) -> Path | None:
        return next((path for path in (entry.template, self._ledger.template) if path.is_dir()), None)

    def _differences(self, branch: str, commit: str, manifest: Manifest) -> list[str]:
        return manifest.differences(self._store.digests(branch, commit))

    def _describe(self, branch: str, commit: str) -> dict[str, Any]:
        address = self._store.address(branch, commit)
        if address.folder:
            return describe_model(address.folder, self._ledger.template)
        return describe_on_hub(str(address.repo), commit)


def describe_on_hub(repo: str, commit: str) -> dict[str, Any]:
    from onsave.stores.hub_faults import sorted_faults

    with sorted_faults(repo):
        return describe_hub_model(repo, commit)


def _require_intact(pin: Path, pinned: Pinned) -> None:
    if not pinned:
        raise OnsaveError("its files are no longer on disk.")
    if name := altered(pin, pinned):
        raise OnsaveError(f"{name} was changed or removed after it was saved, so this step's files cannot be trusted.")
