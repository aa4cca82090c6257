"""Revisions as plain model folders."""

import errno
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from onsave.base.files import (
    atomic_file,
    files_in,
    link_or_copy,
    remove_folder,
    whole_folder,
    write_text,
)
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import PushRecord
from onsave.settings.run import Settings
from onsave.stores.manifest import Digest, Manifest, read_manifest, write_manifest
from onsave.stores.model_facts import describe_model
from onsave.stores.store import Head, StoreUnavailable, Upload


class LocalStore:
    """A branch is a folder, and its commit is a digest of its manifest."""

    is_remote = False
    keeps_files = True
    key = "output_dir"

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._ledger = ledger
        self._root = ledger.revisions
        self.location = str(self._root)
        self.description = f"the local store {self._root}"

    def set_timeouts(self) -> None:
        """There is no network call to limit."""

    def check_access(self) -> None:
        """The store is inside the output folder, which preflight checks."""

    def branches(self) -> dict[str, str]:
        return {path.name: head.commit for path in self._root.glob("[!_]*") if (head := self.head(path.name))}

    def head(self, branch: str) -> Head | None:
        folder = self._root / branch
        if not folder.is_dir():
            return None
        manifest = read_manifest(folder)
        return Head(_commit_of(manifest) if manifest else "", frozenset(files_in(folder)), manifest)

    def digests(self, branch: str, commit: str) -> dict[str, Digest]:
        return {name: Digest.of_file(path) for name, path in files_in(self._root / branch).items()}

    def model_facts(self, branch: str, commit: str) -> dict[str, Any]:
        return describe_model(self._root / branch, self._ledger.template)

    def download(self, branch: str, commit: str, names: Iterable[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._root / branch / name, folder / name)

    def commit(self, branch: str, upload: Upload, parent: Head | None) -> str:
        digests = {}
        with whole_folder(self._root / branch, move=partial(self._move_in, parent=parent)) as folder:
            for name, path in upload.files.items():
                link_or_copy(path, folder / name)
                digests[name] = Digest.of_file(path, upload.sha256.get(name))
                upload.on_progress()
            manifest = upload.make_manifest(digests)
            write_manifest(folder, manifest)
        return _commit_of(manifest)

    def _move_in(self, new: Path, branch: Path, parent: Head | None) -> None:
        """Replace the branch's folder, unless another process has changed it since `parent` was read."""
        changed = StoreUnavailable(f"another process has changed {branch.name}")
        head = self.head(branch.name)
        if (head and head.commit) != (parent and parent.commit):
            raise changed
        old = new.with_name(f"{new.name}-old")
        try:
            if parent:
                branch.rename(old)
                if (found := read_manifest(old)) != parent.manifest and found:  # changed since the check above
                    old.rename(branch)
                    raise changed
            new.rename(branch)  # fails if another folder has taken the name
        except OSError as error:
            raise changed if error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST) else error from None
        shutil.rmtree(old, ignore_errors=True)

    def point(self, branch: str, source: str, commit: str) -> None:
        with atomic_file(self._root / branch, durable=False) as link:
            link.symlink_to(source)

    def delete(self, branch: str) -> None:
        if (path := self._root / branch).is_symlink():  # made by `point`
            path.unlink()
        else:
            remove_folder(path)

    def forget_history(self, branch: str) -> None:
        """A folder holds only its last commit."""

    def edit_card(self, edit: Callable[[str], str]) -> None:
        card = self._root / "README.md"
        write_text(card, edit(card.read_text("utf-8") if card.exists() else ""))

    def record_of(self, branch: str, commit: str) -> PushRecord:
        path = (self._root / branch).relative_to(self._ledger.root)
        return PushRecord(state="published", revision=branch, commit=commit, path=str(path))

    def holds(self, push: PushRecord) -> bool:
        return push.repo is None and not push.store

    def pretrained_name(self, push: PushRecord) -> tuple[str, str]:
        return str(self._ledger.root / str(push.path)), ""


def _commit_of(manifest: Manifest) -> str:
    return Digest.of(manifest.encode()).sha256[:40]
