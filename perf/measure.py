"""Measures onsave and another tool in alternating rounds, and gives the median and the spread of each."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
ROUNDS = int(os.environ.get("PERF_ROUNDS", "3"))


@dataclass(frozen=True)
class Row:
    measure: str  # with the size, such as "Export of 4 GB, whole process"
    unit: str  # "s", "ms" or "MiB"
    ours: Sequence[float]
    peer: str
    theirs: Sequence[float]
    target: str = ""

    def cells(self) -> list[str]:
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        ours, theirs = _summary(self.ours, self.unit), _summary(self.theirs, self.unit)
        return [self.measure, ours, self.peer, theirs, f"{ratio:.3g}", self.target]


def interleave(functions: Mapping[str, Callable[[], T]], rounds: int = ROUNDS) -> dict[str, list[T]]:
    """Run the functions in alternating rounds, so that a slow period of the machine affects all of them."""
    samples: dict[str, list[T]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            os.sync()  # otherwise the previous function's disk writes would slow this one down
            samples[name].append(function())
    return samples


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def process_cost(argv: Sequence[str | Path]) -> tuple[float, float]:
    """The seconds and the peak resident MiB of a command. Linux includes the caller's peak, so keep that low."""
    start = time.perf_counter()
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), argv)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def _summary(samples: Sequence[float], unit: str) -> str:
    median, low, high = (_number(pick(samples)) for pick in (statistics.median, min, max))
    return f"{median} {unit} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
