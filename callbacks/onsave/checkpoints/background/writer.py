"""Completes one draft at a time, on a thread."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onsave.base.errors import BadInput
from onsave.base.logging import logger
from onsave.checkpoints import ranks
from onsave.checkpoints.background import memory
from onsave.checkpoints.background.buffers import Buffers
from onsave.checkpoints.background.snapshot import Snapshot, gathered, map_tensors, tensors_in
from onsave.checkpoints.background.watch import Watch
from onsave.checkpoints.state import live
from onsave.checkpoints.state.draft import Draft
from onsave.checkpoints.state.team import Team

_SWITCH_INTERVAL = 2e-5  # seconds


def unsupported(what: str, remedy: str = "") -> BadInput:
    advice = f"{remedy}, or leave" if remedy else "Leave"
    return BadInput(f"async_checkpoint does not work with {what}. {advice} async_checkpoint out of callbacks.")


class Writer:
    """Made, used and closed on the training thread of every rank. Without an optimizer, state is copied at once."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, *, reserve: bool = True) -> None:
        if live.is_fsdp1(model):
            raise unsupported("FSDP1", "Use FSDP2")
        self._model, self._optimizer = model, optimizer
        self._sharded = live.is_sharded(model)
        self.watch_afresh()
        self._reserve = reserve and (self._sharded or ranks.is_main())
        self._buffers = Buffers()
        # Two threads on one process group would deadlock.
        self._writing, self._polling = Team.apart(), Team.apart()
        self._thread = ThreadPoolExecutor(1, "onsave-writer")  # Python waits for it at exit
        self._reserving: Future[None] | None = None
        self._saving: Future[None] | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_step),  # of any optimizer: a model may have several
            register_optimizer_step_post_hook(self._after_step),
        ]

    def watch_afresh(self) -> None:
        """Call after loading weights, which is no sign that the forward pass changes them."""
        self._watch = Watch(self._model, self._optimizer) if self._optimizer is not None else None

    def start(self, draft: Draft, then: Callable[[], object]) -> None:
        """Take over the draft, and return before it is written. Call `wait` first."""
        snapshot = None
        if self._reserving:
            wait([self._reserving])  # if it failed, so will the copy, and that is reported
        with draft.attempt():
            snapshot = self._snapshot(draft)
        self._copied.clear()
        self._saving = self._thread.submit(self._write, draft, snapshot, then)
        if snapshot is None:
            wait([self._saving])

    def is_done(self) -> bool:
        """Whether `wait` would return at once on every rank. All ranks get the same answer."""
        return self._saving is None or self._polling.all(self._saving.done())

    def wait(self) -> None:
        """Raises, on every rank, if the save failed on any."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        """Finish the save in flight, and give back the memory."""
        for hook in self._hooks:
            hook.remove()
        self._thread.shutdown()
        self._buffers = Buffers()

    def _snapshot(self, draft: Draft) -> Snapshot | None:
        """None if there is no room for a copy. The live tensors are written then, and training has to wait."""
        gathers = any(part.gather for part in draft.parts)
        tensors = tensors_in([part.state for part in draft.parts]) if ranks.is_main() or not gathers else []
        needed = self._buffers.missing_bytes(map(_whole_like, tensors) if gathers else tensors)
        if not needed or needed <= (spare := memory.spare_bytes(shared=self._sharded and not gathers)):
            return Snapshot(draft.parts, self._buffers, self._watch.steady() if self._watch else set())
        logger.warning(
            f"saving {draft.destination.name} synchronously: a copy of the state needs {needed / 2**20:,.0f} MiB "
            f"more, and {spare / 2**20:,.0f} MiB are free."
        )
        for part in draft.parts:
            if part.gather:
                part.state = map_tensors(part.state, lambda tensor: gathered(tensor).cpu())
        return None

    def _write(self, draft: Draft, snapshot: Snapshot | None, then: Callable[[], object]) -> None:
        try:
            with _giving_way():
                with draft.attempt():
                    if snapshot:
                        snapshot.finish()
                self._copied.set()
                draft.complete(self._writing, then)
        except Exception as error:
            if ranks.is_main():
                logger.error(str(error))  # now: a raw loop hears of it only at its next save
            raise
        finally:
            self._copied.set()
            self._buffers.release()

    def _before_step(self, *_: Any) -> None:
        self._copied.wait()
        if self._watch:
            self._watch.before_step()

    def _after_step(self, *_: Any) -> None:
        if not self._watch:
            return
        self._watch.after_step()
        if self._reserve and self._saving is None:
            self._reserve = False
            tensors = self._watch.trained_tensors()
            if self._buffers.missing_bytes(tensors) <= memory.spare_bytes(shared=self._sharded):
                self._reserving = self._thread.submit(self._buffers.reserve, tensors)


@contextmanager
def _giving_way() -> Iterator[None]:
    """Training lets go of the GIL in every torch call, and would wait Python's usual 5 ms to get it back each time."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_INTERVAL))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _whole_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
