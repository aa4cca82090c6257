"""What must not grow with the number of ranks: the time in `on_save`, and the bytes read at a resume."""

import contextlib
import io
from pathlib import Path

from perf.measure import Row, seconds
from perf.saves import ENVIRONMENT
from tests.support import ranks

WORLD = 256  # for `on_save`, where one process acts as rank 0
RESUMING_RANKS = 4


def measure(scratch: Path, scale: int) -> list[Row]:
    if scale > 1:  # the sizes are those of the targets, whatever the scale
        return []
    with contextlib.redirect_stdout(io.StringIO()):
        ((ours, parsing),) = ranks.run(_time_on_save, scratch / "run", env=ENVIRONMENT)
        by_rank = ranks.run(_count_reads, scratch / "full", world=RESUMING_RANKS, env=ENVIRONMENT)
    size, our_reads, stock_reads = (
        [figure / 2**20] for figure in (by_rank[0][0], *(sum(each[at] for each in by_rank) for at in (1, 2)))
    )
    resume = f"Read at a resume from a full state, {RESUMING_RANKS} ranks together"
    return [
        Row(f"`on_save` with a 70B index, {WORLD} ranks", "ms", ours, "torch reads that index", parsing, "under 50 ms"),
        Row(resume, "MiB", our_reads, "the checkpoint's size", size, "at most 2"),
        Row(resume, "MiB", our_reads, "`torch.load` on each rank", stock_reads),
    ]


def _time_on_save(output_dir: Path) -> tuple[list[float], list[float]]:
    import torch.distributed.checkpoint as dcp

    from onsave.checkpoints import layout
    from tests.support.many_ranks import LLAMA_70B, saves_of_many_ranks

    times = [1000 * seconds(on_save) for on_save in saves_of_many_ranks(output_dir, LLAMA_70B, WORLD, saves=9)]
    reader = dcp.FileSystemReader(layout.folder_of(output_dir, 1) / layout.DCP_WEIGHTS)
    return times, [1000 * seconds(reader.read_metadata)]


def _count_reads(folder: Path) -> tuple[int, int, int]:
    import torch

    from tests.support.reads import counting_reads, reads_at_resume

    ours = reads_at_resume(folder, hidden_size=512, intermediate_size=1536)
    with counting_reads(folder) as stock:
        for path in folder.glob("*.bin"):
            torch.load(path)
    return sum(path.stat().st_size for path in folder.iterdir()), ours, stock.bytes
