"""Lets the training thread get the GIL back quickly from the thread that writes a checkpoint.

Training releases the GIL in every torch call. If the writer has taken it, training then waits for Python's switch
interval (5 ms by default) plus its own timer slack (50 µs by default on Linux), and only then asks for it.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_INTERVAL = 5e-6  # seconds
TRAINING_SLACK = 1_000  # nanoseconds
WRITER_SLACK = 1_000_000  # so the writer waits until training releases the GIL, and rarely interrupts it

_SET_SLACK, _GET_SLACK = 29, 30  # PR_SET_TIMERSLACK and PR_GET_TIMERSLACK


@contextmanager
def short_switch_interval() -> Iterator[None]:
    previous = sys.getswitchinterval()
    sys.setswitchinterval(min(previous, _SWITCH_INTERVAL))
    try:
        yield
    finally:
        sys.setswitchinterval(previous)


def set_timer_slack(nanoseconds: int) -> int:
    """Set how late a timed wait may end, for this thread and those that it starts. Returns the previous value."""
    if sys.platform != "linux":
        return nanoseconds
    prctl, unused = ctypes.CDLL(None).prctl, [ctypes.c_ulong(0)] * 3
    previous = prctl(_GET_SLACK, ctypes.c_ulong(0), *unused)
    prctl(_SET_SLACK, ctypes.c_ulong(nanoseconds), *unused)
    return previous
