"""Revisions as plain model folders."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from onsave.base.files import (
    UnreadableFile,
    atomic_file,
    files_in,
    link_or_copy,
    remove_folder,
    whole_folder,
    write_text,
)
from onsave.stores.manifest import MANIFEST, Digest, Manifest
from onsave.stores.store import Address, Head, Upload


class LocalStore:
    """A branch is a folder, and its commit is a digest of its manifest."""

    shares_files = True

    def __init__(self, root: Path) -> None:
        self._root = root

    def branches(self) -> dict[str, str]:
        return {path.name: head.commit for path in self._root.glob("[!_]*") if (head := self.head(path.name))}

    def head(self, branch: str) -> Head | None:
        folder = self._root / branch
        if not folder.is_dir():
            return None
        manifest = None
        with suppress(FileNotFoundError, UnreadableFile):
            manifest = Manifest.parse((folder / MANIFEST).read_bytes(), MANIFEST)
        return Head(_commit_of(manifest) if manifest else "", frozenset(files_in(folder)), manifest)

    def digests(self, branch: str, commit: str) -> dict[str, Digest]:
        return {name: Digest.of_file(path) for name, path in files_in(self._root / branch).items()}

    def commit(self, branch: str, upload: Upload, parent: Head | None) -> str:
        digests = {}
        with whole_folder(self._root / branch) as folder:
            for name, path in upload.files.items():
                link_or_copy(path, folder / name)
                digests[name] = Digest.of_file(path, upload.sha256.get(name))
                upload.on_progress()
            manifest = upload.seal(digests)
            write_text(folder / MANIFEST, manifest.encode().decode())
        return _commit_of(manifest)

    def address(self, branch: str, commit: str) -> Address:
        return Address(folder=self._root / branch)

    def point(self, branch: str, source: str, commit: str) -> None:
        with atomic_file(self._root / branch, durable=False) as link:
            link.symlink_to(source)

    def delete(self, branch: str) -> None:
        remove_folder(self._root / branch)

    def edit_card(self, edit: Callable[[str], str]) -> None:
        card = self._root / "README.md"
        write_text(card, edit(card.read_text("utf-8") if card.exists() else ""))


def _commit_of(manifest: Manifest) -> str:
    return Digest.of(manifest.encode()).sha256[:40]
