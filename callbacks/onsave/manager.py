"""The checkpoints of one run: for loops without a Trainer, also their saving and loading."""

import json
import os
from collections.abc import Callable, Mapping
from operator import index
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from onsave.base.errors import BadInput, unknown
from onsave.base.files import absolute, expanded, write_text
from onsave.base.logging import logger
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.background.writer import Writer
from onsave.checkpoints.state import listing, live, names
from onsave.checkpoints.state.draft import Draft, prepare_folder
from onsave.checkpoints.state.listing import Checkpoint, Resumed
from onsave.checkpoints.state.loop import Loop
from onsave.checkpoints.state.team import Team
from onsave.pipeline.live import LiveRun
from onsave.pipeline.trials import folder_for, for_trial, tune_trial
from onsave.settings.parse import parse_settings
from onsave.settings.run import PUSH, Settings

_ASYNC = "async_checkpoint"
_NEED_A_TRAINER = {
    "auto_resume": "Call manager.load() instead.",
    "save_on_preemption": "Handle the signal in the loop, and call manager.save().",
}


class CheckpointManager:
    """Saves, finds, restores and publishes the checkpoints in `output_dir`.

    `**keys` are a recipe's keys. With several ranks, every rank makes a manager, once the model is wrapped and the
    process group is up, and calls `load` and `save` on it. Without a model, a manager only lists checkpoints.
    """

    _loop: Loop | None

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        model: Any = None,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        processing_class: Any = None,
        **keys: Any,
    ) -> None:
        settings, folder = _settings(keys), absolute(output_dir)
        if model is not None and (trial := tune_trial()):
            settings, folder = for_trial(settings, trial), folder_for(trial, folder)
        run = LiveRun(folder, settings)
        self._set_up(lambda: run, "this manager has no model. Give it one: CheckpointManager(folder, model=model).")
        if model is not None:
            self._loop = Loop(model, optimizer, lr_scheduler, processing_class)

    @classmethod
    def _of(cls, run: Callable[[], LiveRun]) -> Self:
        """The manager of a Trainer's current run."""
        manager = cls.__new__(cls)
        manager._set_up(run, "the Trainer saves and loads this run. Use its save_steps, and the auto_resume callback.")
        return manager

    def _set_up(self, run: Callable[[], LiveRun], without_loop: str) -> None:
        self._run = run
        self._without_loop = without_loop
        self._loop = None
        self._writer: Writer | None = None
        self._step: int | None = None  # the last one saved or loaded; None until the run has begun

    def __enter__(self) -> Self:
        if self._loop and self._step is None:
            self._run().fetch_state()  # it tells a machine with an empty disk which run this is
            self._begin(0)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
        if error is not None:
            return
        if writer:
            writer.wait()
        if self._step is not None and ranks.is_main():
            self._run().finish(self._step)
            self._run().close()

    def load(self, path: str | os.PathLike[str] | None = None) -> Resumed | None:
        """Restore the newest whole checkpoint, or the one at `path`. None if there is none yet."""
        loop, run = self._own_loop(), self._run()
        if self._writer:
            self._writer.wait()
        run.fetch_state()
        if path is None:
            folder = ranks.on_main(lambda: listing.newest_resumable(run.output_dir))
        else:
            folder = ranks.on_main(lambda: listing.resumable(absolute(path)))
        resumed = loop.restore(folder) if folder else None
        if resumed and ranks.is_main():
            logger.info(f"resuming from {folder}")
        self._begin(resumed.step if resumed else 0)
        return resumed

    def save(self, step: int, *, extra: Any = None, metadata: Mapping[str, Any] | None = None) -> Path:
        """Save the state after `step` steps, and return its folder.

        `extra` is this rank's own, and comes back from `load`. `metadata` is JSON, and is listed by `checkpoints`.
        With `async_checkpoint` the folder appears later: see `wait`.
        """
        loop, step, metadata = self._own_loop(), _whole_number(step), _as_json(metadata)
        if self._step is None:
            self._begin(step)
        if self._writer:
            self._writer.wait()
        draft = Draft(self._run().output_dir, step, metadata=metadata)
        with draft.attempt():
            loop.capture(draft, {} if extra is None else extra)
        if self._writer:
            self._writer.start(draft, lambda: self._saved(step))
        else:
            draft.complete(Team(), lambda: self._saved(step))
        self._step = step
        self._run().make_room()
        return draft.destination

    def checkpoints(self) -> list[Checkpoint]:
        """The whole checkpoints in order of step, each with its `step`, `path` and `metadata`."""
        return listing.whole_in(self._run().output_dir)

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint. After a rollback it need not have the highest step."""
        return next(filter(None, map(listing.describe, listing.newest_first(self._run().output_dir).values())), None)

    def containing(self, path: str | os.PathLike[str]) -> Checkpoint | None:
        """The whole checkpoint in which a file or folder lies."""
        return listing.containing(self._run().output_dir, expanded(path))

    def wait(self) -> None:
        """Wait for the save in flight, and then for uploads and local benchmarks."""
        if self._writer:
            self._writer.wait()
        self._run().wait()

    def _own_loop(self) -> Loop:
        if self._loop is None:
            raise BadInput(self._without_loop)
        return self._loop

    def _begin(self, step: int) -> None:
        loop, run = self._own_loop(), self._run()
        prepare_folder(run.output_dir)
        run.begin(step, live.unwrap(loop.model), loop.processing_class)
        self._step = step
        if self._writer:
            self._writer.watch_afresh()
        elif _ASYNC in run.settings.callbacks:
            self._writer = Writer(loop.model, loop.optimizer)

    def _saved(self, step: int) -> None:
        run = self._run()
        write_text(run.output_dir / names.LATEST, str(step), durable=False)
        run.saved(layout.folder_of(run.output_dir, step))


def _settings(keys: Mapping[str, Any]) -> Settings:
    settings = parse_settings(keys)
    for name in settings.callbacks:
        if name in _NEED_A_TRAINER:
            raise BadInput(f"the callback {name} needs a Trainer. {_NEED_A_TRAINER[name]}")
        if name not in (PUSH, _ASYNC):
            raise BadInput(unknown("callback", name, (PUSH, _ASYNC)))
    if settings.baseline:
        raise BadInput("baseline needs a Trainer. Call manager.save(0) before the first step instead.")
    if not settings.publishes and (settings.hub_model_id or settings.hub_model_revision or settings.benchmarks):
        return parse_settings({**keys, "callbacks": [*settings.callbacks, PUSH]})
    return settings


def _whole_number(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
        raise BadInput(f"a step is a whole number from 0 up, not {step!r}.")
    return index(step)


def _as_json(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(metadata or {}))))
    except (TypeError, ValueError) as error:
        raise BadInput(f"metadata must be a JSON object: {error}. Put tensors in extra, or use .item().") from None
