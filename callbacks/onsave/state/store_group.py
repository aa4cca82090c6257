"""Collective operations through the run's key-value store, mainly for the thread that writes checkpoints.

That thread cannot use training's process group: two threads on one group deadlock. A gloo group of its own would cost
each rank one connection to every other rank, and gloo cannot connect where a host's name resolves to 127.0.1.1.
"""

import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from onsave.base.errors import OnsaveError
from onsave.checkpoints import ranks
from onsave.checkpoints.ranks import RankGroup

T = TypeVar("T")

_PART_BYTES = 4 * 2**20  # the store refuses a value over 8 MiB
_SMALL_BYTES = 1024  # values up to this size are sent to or from all ranks in one call
_POLLS_PER_SECOND = 2000  # of all ranks together, in a long wait
_HEARTBEAT_SECONDS = 2  # also how often a rank that waits looks whether another has failed
_SILENCE_SECONDS = 60  # after training has failed, a rank without a heartbeat for this long counts as dead


class StoreGroup(RankGroup):
    """A group in which all messages go to or from rank 0. Create it on the training thread of every rank.

    Rank 0 makes a fixed number of calls to the store for small values, and one more for each part of a large one. The
    other ranks delete the keys.
    """

    def __init__(self) -> None:
        super().__init__()
        self._store = ranks.private_store()
        self._timeout = self._store.timeout.total_seconds()  # `init_process_group` gives the store the run's timeout
        self._calls = 0
        self._sent: list[str] = []  # keys to delete when rank 0 has answered, and so has read them
        self._lost: OnsaveError | None = None
        self.training_has_failed = False

    def to_main(self, value: T) -> list[T]:
        keys = self._next_keys()
        with self._store_errors():
            if self.rank != 0:
                self._sent += self._put({keys[self.rank]: value})
                return []
            self._wait_for(keys, lambda: self._store.check(list(keys.values())), self._lacks)
            heads = self._store.multi_get(list(keys.values()))
            return [value, *(self._read(key, head)[0] for key, head in zip(keys.values(), heads, strict=True))]

    def from_main(self, values: Sequence[T]) -> T:
        keys = self._next_keys()
        with self._store_errors():
            if self.rank == 0:
                self._put({key: values[other] for other, key in keys.items()})
                # Rank 0 may host the store, so it must not exit before the others have read.
                self._wait_for(keys, lambda: self._store.add("read", 0) == len(keys), lambda key: not self._lacks(key))
                self._store.delete_key("read")
                return values[0]
            key = keys[self.rank]
            self._wait_for({0: key}, lambda: self._store.check([key]), self._lacks)
            value, parts = self._read(key, self._store.get(key))
            for done in (*self._sent, *parts, key):
                self._store.delete_key(done)
            self._sent = []
        with suppress(RuntimeError):  # rank 0 may exit as soon as it sees this
            self._store.add("read", 1)
        return value

    def gather(self, value: T) -> list[T]:
        return self.from_main([self.to_main(value)] * self.size)

    def _first_error(self, own: OnsaveError | None) -> OnsaveError | None:
        return self.from_main([next(filter(None, self.to_main(own)), None)] * self.size)

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """Send a heartbeat during a series of calls, and tell the other ranks if this one fails between them.

        An `OnsaveError` is not sent: it is assumed to come from `on_all`, which raises it on every rank.
        """
        try:
            with self._heartbeat():
                yield
        except BaseException as error:
            if not isinstance(error, OnsaveError):
                self._leave(OnsaveError(f"rank {self.rank} failed: {error!r}"))
            raise

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Send the heartbeat from its own thread, so that a slow disk does not stop it."""
        ended = threading.Event()

        def beat() -> None:
            with suppress(RuntimeError):  # if the store is gone, the next collective says so
                while not ended.wait(_HEARTBEAT_SECONDS):
                    self._store.add(f"heartbeat/{self.rank}", 1)

        (thread := threading.Thread(target=beat, name="onsave-heartbeat")).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _next_keys(self) -> dict[int, str]:
        """The keys of a new call that concern this rank, by the rank that rank 0 talks to."""
        self._calls += 1
        return {other: f"{self._calls}/{other}" for other in ([self.rank] if self.rank else range(1, self.size))}

    def _put(self, values: dict[str, Any]) -> list[str]:
        """Store a value, and return all keys that were set. For a large value, the key holds its number of parts."""
        heads, parts = [], []
        for key, value in values.items():
            content = pickle.dumps(value)
            starts = range(0, len(content) if len(content) > _SMALL_BYTES else 0, _PART_BYTES)
            for number, start in enumerate(starts):
                parts.append(f"{key}/{number}")
                self._store.set(parts[-1], content[start : start + _PART_BYTES])
            heads.append(b"%d" % len(starts) if starts else content)
        self._store.multi_set(list(values), heads)
        return [*values, *parts]

    def _read(self, key: str, head: bytes) -> tuple[Any, list[str]]:
        """The value, and the keys of its parts. One call for each part, so that other users of the store get a turn."""
        parts = [f"{key}/{number}" for number in range(int(head))] if head.isdigit() else []
        return pickle.loads(b"".join(map(self._store.get, parts)) or head), parts

    def _lacks(self, key: str) -> bool:
        return not self._store.check([key])

    def _wait_for(self, keys: dict[int, str], is_done: Callable[[], bool], is_late: Callable[[str], bool]) -> None:
        """Wait for other ranks by polling. A blocking call would block every other user of the store's connection."""
        began = last_heard = last_look = time.monotonic()
        late, heard = deque(keys), None
        while not is_done():
            now = time.monotonic()
            is_overdue = now - began > self._timeout
            if now - last_look > _HEARTBEAT_SECONDS:
                last_look = now
                if self._store.check(["failure"]):
                    raise OnsaveError(self._store.get("failure").decode())
            if is_overdue or self.training_has_failed:
                while len(late) > 1 and not is_late(keys[late[0]]):
                    late.popleft()
            if is_overdue:
                raise OnsaveError(
                    f"rank {late[0]} has not answered within the run's timeout of {self._timeout:.0f} s. "
                    "If its disk is that slow, raise ddp_timeout, or the timeout of init_process_group."
                )
            if self.training_has_failed:
                if heard != (heard := (late[0], self._store.add(f"heartbeat/{late[0]}", 0))):
                    last_heard = now
                elif now - last_heard > _SILENCE_SECONDS:
                    raise OnsaveError(f"rank {late[0]} has stopped.")
            time.sleep(min(0.001 + (now - began) / 4, max(0.05, self.size / _POLLS_PER_SECOND)))

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        """Translate the store's errors. After one, the ranks are out of sync, so every later call fails at once."""
        if self._lost:
            raise self._lost
        try:
            yield
        except OnsaveError as error:
            raise self._leave(error) from None
        except RuntimeError as error:
            text = f"rank {self.rank} cannot reach the store of torch.distributed: {error}"
            raise self._leave(OnsaveError(text)) from error

    def _leave(self, error: OnsaveError) -> OnsaveError:
        """Mark this rank as failed, and pass the error to the ranks that wait for it."""
        self._lost = error
        with suppress(RuntimeError):  # without the store, they fail by themselves
            self._store.compare_set("failure", "", str(error))  # the first one stays
        return error
