"""A checkpoint that is being written. It appears under its name whole and durable, or not at all."""

import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import NFS_PATIENCE, files_in, fsync, replace_folder
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.stamp import STAMP, write_stamp
from onsave.checkpoints.state import names
from onsave.checkpoints.state.team import Team

_DRAFTS = "_saving"  # the underscore hides it from rotation and from `push_to_hub`


def prepare_folder(output_dir: Path) -> None:
    """On every rank, before training. Removes what a killed run left half-written, and tries the folder out."""
    drafts = output_dir / _DRAFTS

    def leave_probe() -> str:
        shutil.rmtree(drafts, ignore_errors=True)
        try:
            drafts.mkdir(parents=True, exist_ok=True)
            (probe := drafts / secrets.token_hex(8)).touch()
        except OSError as error:
            raise BadInput(f"cannot write to {output_dir}: {error.strerror}. Use another output folder.") from None
        return probe.name

    probe = ranks.on_main(leave_probe)
    try:
        ranks.on_all(lambda: _await_files(drafts, {probe: 0}))
    finally:
        ranks.on_main(lambda: shutil.rmtree(drafts, ignore_errors=True))


@dataclass
class Part:
    """Tensors that are yet to be written."""

    state: Any
    write: Callable[[Any], object] | None = None  # by this rank alone,
    shards: str = ""  # or by all ranks, into this folder
    gather: bool = False  # rank 0 writes all ranks' shares


class Draft:
    """Small files are written straight into `folder`. The tensors are listed in `parts`, and written by `complete`."""

    def __init__(self, output_dir: Path, step: int, *, merge: bool = False, **facts: Any) -> None:
        self.step = step
        self.destination = layout.folder_of(output_dir, step)
        self.folder = layout.folder_of(output_dir / _DRAFTS, step)
        self.parts: list[Part] = []
        self._merge = merge  # keep the other files of a folder that is already there, as the Trainer does
        self._facts = {"world_size": ranks.world_size(), **facts}
        self._failure: Exception | None = None
        with self.attempt():
            self.folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Hold back an error until `complete`, where all ranks learn of it and none is left waiting."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def add_file(self, name: str, state: Any, *, gather: bool = False) -> None:
        self.parts.append(Part(state, lambda state: torch.save(state, self.folder / name), gather=gather))

    def add_shards(self, name: str, state: Any) -> None:
        self.parts.append(Part(state, shards=name))

    def complete(self, team: Team, then: Callable[[], object]) -> None:
        """On every rank. Rank 0 calls `then` once the checkpoint is durable."""
        try:
            team.do(self._write_own_parts)
            reports = team.do(lambda: self._write_shards(team))
            written = {name: size for report in reports for name, size in report.items()}
            team.do(lambda: self._commit(written) if ranks.is_main() else None)
        except OnsaveError as error:
            raise OnsaveError(f"{self.destination} could not be saved: {error}\nOlder checkpoints are kept.") from error
        finally:
            self.parts.clear()
            if ranks.is_main():
                shutil.rmtree(self.folder.parent, ignore_errors=True)
            team.do(lambda: None)  # or a rank could start the next draft in the folder that is being removed
        team.do(lambda: then() if ranks.is_main() else None)

    def _write_own_parts(self) -> None:
        if self._failure:
            raise self._failure
        for part in self.parts:
            if part.write and (ranks.is_main() or not part.gather):
                part.write(part.state)

    def _write_shards(self, team: Team) -> dict[str, int]:
        """Returns the sizes of all the files that bear this rank's number."""
        for part in self.parts:
            if part.shards:
                writer = dcp.FileSystemWriter(self.folder / part.shards, per_thread_copy_ahead=0)
                dcp.save(part.state, storage_writer=writer, process_group=team.group)
        files = files_in(self.folder)
        return {name: path.stat().st_size for name, path in files.items() if names.writer_of(name) == ranks.rank()}

    def _commit(self, written: dict[str, int]) -> None:
        _await_files(self.folder, written)
        if self._merge and self.destination.is_dir():
            self._take_over_other_files()
        write_stamp(self.folder, self.step, output_dir=self.destination.parent, **self._facts)
        for path in (*self.folder.rglob("*"), self.folder):
            fsync(path)
        replace_folder(self.folder, self.destination)
        fsync(self.destination.parent)

    def _take_over_other_files(self) -> None:
        for path in self.destination.iterdir():
            if path.name != STAMP and not (target := self.folder / path.name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, target)


def _await_files(folder: Path, sizes: dict[str, int]) -> None:
    deadline = time.monotonic() + NFS_PATIENCE
    for name, size in sizes.items():
        while not (folder / name).exists() or (folder / name).stat().st_size != size:
            if time.monotonic() > deadline:
                raise BadInput(
                    f"rank {ranks.rank()} cannot see {folder / name}, which another rank wrote. "
                    "Use an output folder that all ranks share."
                )
            time.sleep(0.2)
