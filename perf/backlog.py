"""Whether a checkpoint and a job cost the same in a large run as in a small one. `onsave bench` does the work."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import psutil

from perf.measure import Row, interleave
from tests.support.checkpoints import write_checkpoint

_runs = count()
_SCORE = ["sh", "-c", 'echo \'{"m": 1}\' > "$ONSAVE_RESULT"']


def measure(scratch: Path, scale: int) -> list[Row]:
    many, benchmarks = 1000 if scale == 1 else 3000, 50 if scale == 1 else 100
    checkpoint = interleave({"many": partial(_checkpoint, scratch, many), "few": partial(_checkpoint, scratch, 40)})
    job = interleave({"many": partial(_job, scratch, benchmarks), "few": partial(_job, scratch, 5)})
    return [
        Row(
            f"CPU time of `bench` for a checkpoint, among {many:,}",
            "ms",
            checkpoint["many"],
            "the same among 40",
            checkpoint["few"],
            "at most 2",
        ),
        Row(
            f"CPU time of `bench` for a job, with {benchmarks} benchmarks",
            "ms",
            job["many"],
            "the same with 5",
            job["few"],
            "at most 2",
        ),
    ]


def _checkpoint(scratch: Path, checkpoints: int) -> float:
    """From the 5th revision to the 35th, while the jobs are being run."""
    return _cost(scratch, checkpoints, 1, (5, 35), lambda root: len(list(root.glob("revisions/main-step-*"))))


def _job(scratch: Path, benchmarks: int) -> float:
    """From the 10th score to the 90th, of 100 jobs."""
    return _cost(
        scratch, 100 // benchmarks, benchmarks, (10, 90), lambda root: len(list(root.glob("steps/*/*/result-*")))
    )


def _cost(
    scratch: Path, checkpoints: int, benchmarks: int, span: tuple[int, int], done: Callable[[Path], int]
) -> float:
    out = scratch / f"run{next(_runs)}"
    for step in range(1, checkpoints + 1):
        write_checkpoint(out, step, max_steps=checkpoints)
    listed = [{"name": f"b{number}", "command": _SCORE} for number in range(benchmarks)]
    (recipe := scratch / "recipe.yaml").write_text(json.dumps({"benchmarks": listed, "onsave": {"scheduler": "local"}}))
    marks = []
    with subprocess.Popen([sys.executable, "-m", "onsave", "bench", out, "--config", recipe, "--wait"]) as bench:
        try:
            for target in span:
                while (reached := done(out / "_onsave")) < target and bench.poll() is None:
                    time.sleep(0.01)
                marks.append((sum(psutil.Process(bench.pid).cpu_times()[:2]), reached))
        finally:
            bench.kill()
    time.sleep(0.5)  # for its last job
    return 1000 * (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])
