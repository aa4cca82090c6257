"""A checkpoint that is being written. It gets its final name only when it is complete and flushed to disk."""

import copy
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import fsync, replace_folder
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.layout import AVERAGED_WEIGHTS
from onsave.checkpoints.ranks import MissedCollective, RankGroup
from onsave.checkpoints.stamp import STAMP, sizes_of_rank, wait_for_files, write_stamp
from onsave.state.retry import MakeRoom, retry_write
from onsave.state.shards import ShardWriter

T = TypeVar("T")

_TEMPORARY = "_saving"  # the underscore hides it from rotation and from `push_to_hub`


def prepare_output_dir(output_dir: Path) -> None:
    """Remove unfinished saves, and check that all ranks share the folder. Call on every rank, before training."""
    temporary = output_dir / _TEMPORARY

    def write_probe() -> str:
        shutil.rmtree(temporary, ignore_errors=True)
        try:
            temporary.mkdir(parents=True, exist_ok=True)
            (probe := temporary / secrets.token_hex(8)).touch()
        except OSError as error:
            raise BadInput(f"cannot write to {output_dir}: {error.strerror}. Use another output folder.") from None
        return probe.name

    probe = ranks.on_main(write_probe)
    try:
        ranks.on_all(lambda: _require_files(temporary, {probe: 0}))
    finally:
        ranks.on_main(lambda: shutil.rmtree(temporary, ignore_errors=True))


@dataclass
class DeferredWrite:
    """Tensors that will be written later. Either `write` or `shard_folder` is set."""

    state: Any
    write: Callable[[Any], object] | None = None  # writes them on this rank alone
    shard_folder: str = ""  # all ranks write their shards into this subfolder
    gather: bool = False  # the shards are gathered, and only rank 0 calls `write`


class PendingCheckpoint:
    """Callers write small files straight into the temporary `folder`, and add tensors to `writes`.

    `complete` writes the tensors and renames `folder` to `destination`.
    """

    def __init__(self, output_dir: Path, step: int, *, merge: bool = False, **stamp_fields: Any) -> None:
        self.step = step
        self.destination = layout.folder_of(output_dir, step)
        self.folder = layout.folder_of(output_dir / _TEMPORARY, step)
        self.writes: list[DeferredWrite] = []
        self.make_room: MakeRoom = lambda error: False
        self._merge = merge  # if the destination exists, keep its other files, as the Trainer does
        self._stamp_fields = {"world_size": ranks.world_size(), **stamp_fields}
        self._deferred_error: Exception | None = None
        with self.defer_errors():
            self.folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Catch an error, and raise it in `complete` on all ranks. Raising it here would leave the others waiting.

        The block must not skip a collective when it fails.
        """
        try:
            yield
        except MissedCollective:
            raise
        except Exception as error:
            self._deferred_error = self._deferred_error or error

    @property
    def has_failed(self) -> bool:
        """Whether this rank has deferred an error."""
        return self._deferred_error is not None

    def add_file(self, name: str, state: Any, *, gather: bool = False) -> None:
        self.writes.append(DeferredWrite(state, lambda state: torch.save(state, self.folder / name), gather=gather))

    def add_shards(self, name: str, state: Any) -> None:
        self.writes.append(DeferredWrite(state, shard_folder=name))

    def complete(self, group: RankGroup, then: Callable[[], object]) -> None:
        """Write the tensors and move the folder into place. Call on every rank. Rank 0 calls `then` at the end."""
        failure = None
        try:
            _run_stage(group, self._write_files)
            for deferred in self.writes:
                if deferred.shard_folder:
                    self._write_shards(group, ShardWriter(self.folder / deferred.shard_folder, deferred.state))
            sizes = group.to_main(_run_stage(group, self._flush_own_files))
            _run_stage(group, lambda: self._commit(sizes) if group.rank == 0 else None)
        except OnsaveError as error:
            failure = error
        finally:
            self.writes.clear()
            if group.rank == 0:
                shutil.rmtree(self.folder.parent, ignore_errors=True)
        with suppress(OnsaveError):  # it fails only if a rank is lost, which another stage reports
            _run_stage(group, lambda: None)  # the next save must not start in a folder that is being removed
        if failure:
            message = f"{self.destination} could not be saved: {failure}\nOlder checkpoints are kept."
            raise OnsaveError(message) from failure
        _run_stage(group, lambda: then() if group.rank == 0 else None)

    def _write_files(self) -> None:
        if self._deferred_error:
            raise self._deferred_error
        for deferred in self.writes:
            if deferred.write and (ranks.is_main() or not deferred.gather):
                # A copy of the dict for each attempt, because `save_pretrained` empties it.
                self._retrying(lambda write, state: write(copy.copy(state)), deferred.write, deferred.state)

    def _write_shards(self, group: RankGroup, writer: ShardWriter) -> None:
        plans = group.to_main(_run_stage(group, partial(self._retrying, writer.plan)))
        plan = group.from_main(_run_stage(group, lambda: writer.combine_plans(plans) if plans else []))
        results = group.to_main(_run_stage(group, partial(self._retrying, writer.write, plan)))
        _run_stage(group, lambda: self._retrying(writer.write_index, results) if results else None)

    def _retrying(self, write: Callable[..., T], *args: Any) -> T:
        return retry_write(self.make_room, write, *args)

    def _flush_own_files(self) -> dict[str, int]:
        """Flush this rank's files to disk. Returns their sizes, so that rank 0 can wait until it sees them."""
        sizes = sizes_of_rank(self.folder, ranks.rank(), ranks.world_size())
        for name in sizes:
            fsync(self.folder / name)
        return sizes

    def _commit(self, sizes: list[dict[str, int]]) -> None:
        written = {name: size for of_rank in sizes for name, size in of_rank.items()}
        _require_files(self.folder, written)
        if self._merge and self.destination.is_dir():
            self._copy_existing_files()
        stamp = partial(write_stamp, output_dir=self.destination.parent, sizes=written, **self._stamp_fields)
        self._retrying(stamp, self.folder, self.step)
        for path in (*self.folder.rglob("*"), self.folder):
            if path.relative_to(self.folder).as_posix() not in written:
                fsync(path)
        replace_folder(self.folder, self.destination)
        fsync(self.destination.parent)

    def _copy_existing_files(self) -> None:
        for path in self.destination.iterdir():
            if (
                path.name not in (STAMP, layout.SUPPLEMENT, AVERAGED_WEIGHTS.partition("/")[0])
                and not (target := self.folder / path.name).exists()
            ):
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, target)


def _run_stage(group: RankGroup, stage: Callable[[], T]) -> T:
    """Run one stage of a save on every rank. If it fails, all raise the same error, which names the rank."""

    def run() -> T:
        try:
            if ranks.world_size() != group.size:  # every rank would now act as rank 0
                raise OnsaveError("the process group was destroyed during the save. Call manager.wait() before that.")
            return stage()
        except Exception as error:
            text = str(error) if isinstance(error, OnsaveError | OSError) else repr(error)
            raise OnsaveError(f"rank {group.rank}: {text}" if group.size > 1 else text) from error

    return group.on_all(run, same_error=True)


def _require_files(folder: Path, sizes: dict[str, int]) -> None:
    if missing := wait_for_files(folder, sizes):
        raise BadInput(
            f"rank {ranks.rank()} cannot see {folder / missing}, which another rank wrote. "
            "Use an output folder that all ranks share."
        )
