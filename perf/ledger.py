"""What reading a long run costs, and what onsave adds to the start of every interpreter."""

import site
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from perf.measure import ROUNDS, Row, interleave, process_cost
from tests.support.worker_load import watched_worker

BENCHMARKS = 5
_READ_PATH_FILE = "import site, sys, time; t = time.perf_counter(); site.addpackage(*sys.argv[1:], set()); " + (
    "print(1000 * (time.perf_counter() - t))"
)


def measure(scratch: Path, scale: int) -> list[Row]:
    size, small = 200 * scale, 20
    with (
        watched_worker(scratch / "long", size, BENCHMARKS) as long,
        watched_worker(scratch / "short", small, BENCHMARKS) as short,
    ):
        save = interleave(
            {"long": lambda: len(long.paths_for_a_new_save()), "short": lambda: len(short.paths_for_a_new_save())}
        )
        time.sleep(1)
        with ThreadPoolExecutor() as pool:
            idle = list(pool.map(lambda worker: [len(worker.paths_when_idle(60))], (long, short)))
    status = interleave({name: partial(_status, scratch / name) for name in ("long", "short")}, 3 * ROUNDS)
    sizes, peer = f"{size:,} checkpoints with {BENCHMARKS} benchmarks", f"the same at {small}"
    rows = [
        Row(f"`onsave status`, whole process, {sizes}", "s", status["long"], peer, status["short"], "under 2 s"),
        Row(f"The worker, for one new save, {sizes}", "calls", save["long"], peer, save["short"], "at most 2"),
        Row(f"The worker, in an idle minute, {sizes}", "calls", idle[0], peer, idle[1], "under 600 calls"),
    ]
    return [*rows, _hook(scratch)] if scale == 1 else rows


def _status(output_dir: Path) -> float:
    return process_cost([Path(sys.executable).with_name("onsave"), "status", output_dir])[0]


def _hook(scratch: Path) -> Row:
    def read(folder: str, name: str) -> float:
        return float(subprocess.check_output([sys.executable, "-S", "-c", _READ_PATH_FILE, folder, name]))

    (scratch / "bare.pth").write_text("import sys\n")
    took = interleave(
        {"ours": lambda: read(site.getsitepackages()[0], "onsave.pth"), "bare": lambda: read(str(scratch), "bare.pth")},
        7 * ROUNDS,
    )
    return Row(
        "`onsave.pth` at interpreter start", "ms", took["ours"], "a `.pth` of `import sys`", took["bare"], "under 2 ms"
    )
