"""What a save costs training: async_checkpoint compared with the stock Trainer and `dcp.async_save`.

Each method trains the same model in separate processes. Each rank has one compute thread and one more free core.
"""

import contextlib
import io
import os
import shutil
from pathlib import Path

from perf.measure import Row
from tests.support import ranks

Figures = dict[str, list[float]]

_PEERS = {"stock": "stock Trainer", "dcp": "dcp.async_save"}
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_ENDPOINT": "http://127.0.0.1:9"}
_SAVES = {"ours": 5, "stock": 3, "dcp": 3}  # each gives one sample


def measure(scratch: Path, scale: int) -> list[Row]:
    sharded = max((os.cpu_count() or 2) // 2, 1)
    rows = []
    for label, world in [("one process", None), (f"FSDP2 on {sharded} rank{'s' * (sharded > 1)}", sharded)]:
        methods = ("ours", "stock", "dcp") if world else ("ours", "stock")
        runs = {name: _run(scratch / "saves", scale, name, world) for name in methods}
        rows += _rows(runs, f"{runs['ours']['bytes'][0] / 1e9:.2g} GB, {label}")
    return rows


def _rows(runs: dict[str, Figures], case: str) -> list[Row]:
    ours, blocked = runs["ours"], f"Training blocked by a save, {case}"
    targets = {"stock": "at most 0.01, from 1.2 GB", "dcp": ""}
    return [
        *(
            Row(blocked, "ms", ours["blocked"], _PEERS[peer], runs[peer]["blocked"], targets[peer])
            for peer in _PEERS
            if peer in runs
        ),
        Row(f"Of that, in the save's own call, {case}", "ms", ours["call"], _PEERS["stock"], runs["stock"]["call"]),
        Row(f"Of that, waiting for a free core, {case}", "ms", ours["queued"], "all of it", ours["blocked"]),
        Row(f"Of that, steal time of its core, {case}", "ms", ours["stolen"], "all of it", ours["blocked"]),
        Row(f"A step beside the write, {case}", "ms", ours["beside"], "a step with no write", ours["quiet"]),
    ]


def _run(folder: Path, scale: int, method: str, world: int | None) -> Figures:
    os.sync()  # otherwise the previous method's disk writes would slow this one down
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            arguments = folder, scale, method, world is not None, _SAVES[method]
            by_rank = ranks.run(_train, *arguments, world=world, env=ENVIRONMENT)
        return max(by_rank, key=lambda figures: sum(figures["blocked"]))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _train(*arguments: object) -> Figures:
    from perf.saves_training import train  # only in the ranks: torch would raise other figures' peak memory

    return train(*arguments)
