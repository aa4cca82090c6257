"""Collective operations through the run's key-value store, mainly for the thread that writes checkpoints.

That thread cannot use training's process group: two threads on one group deadlock. A gloo group of its own would cost
each rank one connection to every other rank, and gloo cannot connect where a host's name resolves to 127.0.1.1.
"""

import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from onsave.base.errors import OnsaveError
from onsave.checkpoints import ranks
from onsave.checkpoints.ranks import RankGroup

T = TypeVar("T")

_PART_BYTES = 4 * 2**20  # the store refuses a value over 8 MiB
_POLLS_PER_SECOND = 2000  # of all ranks together, in a long wait
_HEARTBEAT_SECONDS = 2
_SILENCE_SECONDS = 60  # after training has failed, a rank without a heartbeat for this long counts as dead


class StoreGroup(RankGroup):
    """Create it on the training thread of every rank. Rank 0 talks to each rank, and the others only to rank 0."""

    def __init__(self) -> None:
        super().__init__()
        self._rank, self._store = ranks.rank(), ranks.private_store()
        self._timeout = self._store.timeout.total_seconds()  # `init_process_group` gives the store the run's timeout
        self._calls = 0
        self._lost: OnsaveError | None = None
        self.training_has_failed = False

    def to_main(self, value: T) -> list[T]:
        self._calls += 1
        if self._rank != 0:
            self._put(self._rank, value)
            return []
        return [value, *(self._take(other, sender=other) for other in range(1, self.size))]

    def from_main(self, values: Sequence[T]) -> T:
        self._calls += 1
        if self._rank != 0:
            return self._take(self._rank, sender=0)
        keys = {other: self._put(other, values[other]) for other in range(1, self.size)}
        for other, key in keys.items():  # rank 0 may host the store, so it must not exit before the others have read
            self._wait_for(other, lambda key=key: not self._store.check([key]))  # type: ignore[misc]
        return values[0]

    def gather(self, value: T) -> list[T]:
        return self.from_main([self.to_main(value)] * self.size)

    def _first_error(self, own: OnsaveError | None) -> OnsaveError | None:
        return self.from_main([next(filter(None, self.to_main(own)), None)] * self.size)

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Shows the other ranks that this one is alive, however long its disk takes."""
        ended = threading.Event()

        def beat() -> None:
            with suppress(RuntimeError):  # if the store is gone, the next collective says so
                while not ended.wait(_HEARTBEAT_SECONDS):
                    self._store.add(f"heartbeat/{self._rank}", 1)

        (thread := threading.Thread(target=beat, name="onsave-heartbeat")).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _put(self, owner: int, value: object) -> str:
        """Returns the key that exists until the value has been taken."""
        key, content = f"{self._calls}/{owner}", pickle.dumps(value)
        starts = range(0, len(content), _PART_BYTES)
        with self._store_errors():
            for number, start in enumerate(starts):
                self._store.set(f"{key}/{number}", content[start : start + _PART_BYTES])
            self._store.set(key, str(len(starts)))
        return key

    def _take(self, owner: int, *, sender: int) -> T:  # type: ignore[type-var]
        key = f"{self._calls}/{owner}"
        self._wait_for(sender, lambda: self._store.check([key]))
        with self._store_errors():
            parts = [f"{key}/{number}" for number in range(int(self._store.get(key)))]
            content = b"".join(map(self._store.get, parts))
            for part in parts:
                self._store.delete_key(part)
        with suppress(RuntimeError):  # rank 0 may exit as soon as it sees this
            self._store.delete_key(key)
        return pickle.loads(content)

    def _wait_for(self, other: int, condition: Callable[[], bool]) -> None:
        """Polls, because a blocking call would hold up every other user of the store's connection."""
        began = last_heard = time.monotonic()
        beats = None
        with self._store_errors():
            while not condition():
                now = time.monotonic()
                if now - began > self._timeout:
                    raise OnsaveError(
                        f"rank {other} has not answered within the run's timeout of {self._timeout:.0f} s. "
                        "If its disk is that slow, raise ddp_timeout, or the timeout of init_process_group."
                    )
                if self.training_has_failed:
                    if beats != (beats := self._store.add(f"heartbeat/{other}", 0)):
                        last_heard = now
                    elif now - last_heard > _SILENCE_SECONDS:
                        raise OnsaveError(f"rank {other} has stopped.")
                time.sleep(min(0.001 + (now - began) / 4, max(0.05, self.size / _POLLS_PER_SECOND)))

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        """After one failure the ranks are out of step, so every later call fails at once."""
        if self._lost is None:
            try:
                yield
                return
            except OnsaveError as error:
                self._lost = error
            except RuntimeError as error:
                self._lost = OnsaveError(f"rank {self._rank} cannot reach the store of torch.distributed: {error}")
        raise self._lost
