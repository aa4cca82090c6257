"""What the pipeline needs from a place that holds revisions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from onsave.base.errors import OnsaveError
from onsave.stores.manifest import Digest, Manifest


class StoreUnavailable(OnsaveError):
    """Worth another attempt. What was asked may have happened or not."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class StoreRefused(OnsaveError):
    """No attempt can succeed until a person mends the token or the quota."""


@dataclass(frozen=True)
class Head:
    """What a branch holds now."""

    commit: str
    names: frozenset[str]
    manifest: Manifest | None
    blank: bool = False  # created, but nothing was committed to it


@dataclass(frozen=True, kw_only=True)
class Upload:
    """Files on their way into one commit."""

    files: Mapping[str, Path]
    sha256: Mapping[str, str]  # those already known
    seal: Callable[[dict[str, Digest]], Manifest]  # called once every byte is read; may raise to call the commit off
    on_progress: Callable[[], None]


@dataclass(frozen=True)
class Address:
    repo: str | None = None
    url: str | None = None
    folder: Path | None = None


class Store(Protocol):
    shares_files: bool  # whether it keeps the very files it is given, which then must not be links to the Trainer's

    def branches(self) -> dict[str, str]:
        """Each branch's commit."""

    def head(self, branch: str) -> Head | None: ...

    def digests(self, branch: str, commit: str) -> dict[str, Digest]:
        """The files that the store itself says are there. No weights are downloaded."""

    def commit(self, branch: str, upload: Upload, parent: Head | None) -> str:
        """Make the branch hold exactly these files and their manifest, unless it has moved since `parent`."""

    def address(self, branch: str, commit: str) -> Address: ...

    def point(self, branch: str, source: str, commit: str) -> None:
        """Make `branch` show the commit of the branch `source`."""

    def delete(self, branch: str) -> None: ...

    def edit_card(self, edit: Callable[[str], str]) -> None:
        """Rewrite the front page of the store."""
