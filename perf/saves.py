"""What a save costs training: async_checkpoint compared with the stock Trainer and `dcp.async_save`.

Each method trains the same model in separate processes. Each rank has one compute thread and one more free core.
"""

import contextlib
import io
import os
import shutil
from functools import partial
from pathlib import Path

from perf.measure import Row, interleave
from tests.support import ranks

Figures = dict[str, float]

_PEERS = {"stock": "stock Trainer", "dcp": "dcp.async_save"}
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_ENDPOINT": "http://127.0.0.1:9"}


def measure(scratch: Path, scale: int) -> list[Row]:
    sharded = max((os.cpu_count() or 2) // 2, 1)
    rows = []
    for label, world in [("one process", None), (f"FSDP2 on {sharded} rank{'s' * (sharded > 1)}", sharded)]:
        methods = ("ours", "stock", "dcp") if world else ("ours", "stock")
        runs = interleave({name: partial(_run, scratch / "saves", scale, name, world) for name in methods})
        rows += _rows(runs, f"{runs['ours'][0]['bytes'] / 1e9:.2g} GB, {label}")
    return rows


def _rows(runs: dict[str, list[Figures]], case: str) -> list[Row]:
    def row(title: str, figure: str, unit: str, peer: str, target: str = "") -> Row:
        ours, theirs = ([run[figure] for run in runs[name]] for name in ("ours", peer))
        return Row(f"{title}, {case}", unit, ours, _PEERS[peer], theirs, target)

    return [
        row("Training time lost to a save", "lost", "ms", "stock", "at most 0.05, from 1.2 GB"),
        *([row("Training time lost to a save", "lost", "ms", "dcp")] if "dcp" in runs else []),
        row("Whole run with frequent saves", "whole", "s", "stock", "faster"),
    ]


def _run(folder: Path, scale: int, method: str, world: int | None) -> Figures:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            by_rank = ranks.run(_train, folder, scale, method, world is not None, world=world, env=_ENVIRONMENT)
        return max(by_rank, key=lambda figures: figures["lost"])
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _train(*arguments: object) -> Figures:
    from perf.saves_training import train  # only in the ranks: torch would raise other figures' peak memory

    return train(*arguments)
