"""`onsave.json`: which run and save a revision holds, and the checksums of its files."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

from onsave.base import versions
from onsave.base.files import UnreadableFile, parse_json, sha256_of, write_text

MANIFEST = "onsave.json"


@dataclass(frozen=True)
class Digest:
    size: int
    sha256: str

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(len(content), hashlib.sha256(content).hexdigest())

    @classmethod
    def of_file(cls, path: Path, sha256: str | None = None) -> Self:
        return cls(path.stat().st_size, sha256 or sha256_of(path))


@dataclass(frozen=True, kw_only=True)
class Manifest:
    run_id: str
    step: int
    save_id: str
    saved_at: float
    files: dict[str, Digest]
    # These three are left out when they are empty. The first two are those of `SaveRecord`.
    training: int = 0
    ancestors: dict[str, int] = field(default_factory=dict)
    origin: str = ""  # a digest of the output folder's path

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        stored = parse_json(content, name, versions.MANIFEST)
        try:
            manifest = cls(
                run_id=str(stored["run_id"]),
                step=int(stored["step"]),
                save_id=str(stored["save_id"]),
                saved_at=float(stored["saved_at"]),
                files={path: Digest(file["size"], file["sha256"]) for path, file in stored["files"].items()},
                training=int(stored.get("training", 0)),
                ancestors={str(number): int(step) for number, step in stored.get("ancestors", {}).items()},
                origin=str(stored.get("origin", "")),
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UnreadableFile(f"{name} is damaged: {error!r}") from None
        # These become paths on this machine.
        for path in (*manifest.files, manifest.save_id, manifest.run_id):
            if not path or path.startswith("/") or ".." in PurePosixPath(path).parts:
                raise UnreadableFile(f'{name} is damaged: "{path}" points outside its folder')
        return manifest

    def encode(self) -> bytes:
        optional = ("training", "ancestors", "origin")
        fields = {name: value for name, value in asdict(self).items() if value or name not in optional}
        return json.dumps({"format": versions.MANIFEST, **fields}, indent=1).encode() + b"\n"

    def differences(self, found: dict[str, Digest]) -> list[str]:
        """A line for each file that is not as listed here."""
        lines = [f"{name} is missing" for name in self.files if name not in found]
        lines += [f"{name} differs" for name, digest in self.files.items() if found.get(name, digest) != digest]
        return lines + [f"{name} is extra" for name in found if name not in self.files and name != MANIFEST]


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder has no readable manifest."""
    try:
        return Manifest.parse((folder / MANIFEST).read_bytes(), MANIFEST)
    except (FileNotFoundError, UnreadableFile):
        return None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / MANIFEST, manifest.encode().decode())
