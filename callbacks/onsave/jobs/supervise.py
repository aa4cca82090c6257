"""Waits for a job's processes, passes signals on to them, and ends them in good order."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from onsave.base.errors import OnsaveError

Cause = Literal["exit", "signal", "interrupt", "timeout", "cancel"]

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_POLL_SECONDS = 0.05


class NodeLost(OnsaveError):
    """A child went out of reach with its machine."""


class Child(Protocol):
    def poll(self) -> int | None: ...

    def warn(self) -> None: ...

    def stop(self, signum: int) -> None: ...

    def kill(self) -> None: ...


@dataclass(frozen=True)
class Ending:
    status: int  # of the first child that failed
    cause: Cause = "exit"


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """A list to which the signals meant for the job are added as they come."""
    caught: list[int] = []
    wanted = set(_FORWARDED) if threading.current_thread() is threading.main_thread() else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        wanted.discard(signal.SIGHUP)
    before = {number: signal.signal(number, lambda signum, _: caught.append(signum)) for number in wanted}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Supervisor:
    def __init__(self, children: Sequence[Child], signals: list[int], grace: float) -> None:
        self._children = children
        self._signals = signals
        self._grace = grace
        self._cause: Cause | None = None
        self._kill_at = math.inf

    def wait(self, time_limit: float | None = None, cancelled: Callable[[], bool] = lambda: False) -> Ending:
        deadline = time.monotonic() + (time_limit or math.inf)
        failure = 0
        while True:
            while self._signals:
                self._pass_on(self._signals.pop(0))
            statuses = [child.poll() for child in self._children]
            failure = failure or next(filter(None, statuses), 0)
            if None not in statuses:
                break
            if time.monotonic() > self._kill_at:
                failure = failure or 128 + signal.SIGKILL
                break
            if failure:
                self._stop("exit")  # the other nodes would wait for the failed one in a collective
            elif cancelled():
                self._stop("cancel")
            elif time.monotonic() > deadline:
                self._stop("timeout")
            time.sleep(_POLL_SECONDS)
        if self._cause:
            for child in self._children:
                child.kill()
        return Ending(failure, self._cause or "exit")

    def _pass_on(self, signum: int) -> None:
        if signum == signal.SIGUSR1:
            for child in self._children:
                child.warn()
        elif signum != signal.SIGINT:
            self._stop("signal")
        elif self._cause:
            self._kill_at = 0  # Ctrl-C, again
        else:
            self._stop("interrupt", signum)

    def _stop(self, cause: Cause, signum: int = signal.SIGTERM) -> None:
        if self._cause is None:
            self._cause = cause
            self._kill_at = time.monotonic() + self._grace
            for child in self._children:
                child.stop(signum)
