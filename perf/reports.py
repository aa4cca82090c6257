"""What `onsave report` and `onsave compare` cost on a run with many answers."""

import os
import random
import shutil
import sys
from pathlib import Path

from onsave.scores.items import ANSWERS, keep_items
from perf.measure import Row, interleave, process_cost
from tests.support.reports import Run

CHECKPOINTS, ITEMS = 200, 10_000
_DISTINCT = 10  # sets of answers. The checkpoints take turns, because making each takes a second
_ONSAVE = Path(sys.executable).with_name("onsave")
_PANDAS = "import sys, pandas; [pandas.read_json(file, lines=True) for file in sys.argv[1:]]"


def measure(scratch: Path, scale: int) -> list[Row]:
    if scale != 1:  # the targets are for this size
        return []
    run, bare = _run(scratch / "run", _answers(scratch)), _run(scratch / "bare", None)
    pages = {"ours": scratch / "ours.html", "bare": scratch / "bare.html"}
    two_files = sorted(run.rglob(ANSWERS))[:: CHECKPOINTS - 1]
    costs = interleave(
        {
            "report": lambda: process_cost([_ONSAVE, "report", run, "--html", pages["ours"], "--csv", scratch / "csv"]),
            "bare": lambda: process_cost([_ONSAVE, "report", bare, "--html", pages["bare"], "--csv", scratch / "csv"]),
            "compare": lambda: process_cost([_ONSAVE, "compare", f"{run}@1", run, "--show", "3"]),
            "pandas": lambda: process_cost([sys.executable, "-c", _PANDAS, *two_files]),
        }
    )
    seconds, memory = ({name: [cost[part] for cost in own] for name, own in costs.items()} for part in (0, 1))
    sizes = {name: [page.stat().st_size / 2**20] for name, page in pages.items()}
    report, peer = f"`onsave report`, {CHECKPOINTS} checkpoints of {ITEMS:,} answers", "the same without answers"
    compare = f"`onsave compare`, {ITEMS:,} answers, whole process"
    return [
        Row(f"{report}, whole process", "s", seconds["report"], peer, seconds["bare"], "under 10 s"),
        Row(f"{report}, peak memory", "MiB", memory["report"], peer, memory["bare"], "under 300 MiB"),
        Row(f"{report}, size of the page", "MiB", sizes["ours"], peer, sizes["bare"], "under 5 MB"),
        Row(compare, "s", seconds["compare"], "pandas, only reading both files", seconds["pandas"], "under 3 s"),
    ]


def _answers(scratch: Path) -> list[tuple[Path, float]]:
    """Folders of kept answers of about 1 kB each, with their accuracies."""
    chance, made = random.Random(0), []
    words = [f"{chance.getrandbits(20):x}" for _ in range(2000)]
    texts = [" ".join(chance.choices(words, k=80)) for _ in range(1000)]
    for number in range(_DISTINCT):
        right = [chance.random() < item / ITEMS + number / 100 for item in range(ITEMS)]
        answers = (
            {"id": str(item), "scores": {"acc": float(score)}, "target": str(item)}
            | {"input": texts[item % len(texts)], "output": chance.choice(texts)}
            for item, score in enumerate(right)
        )
        keep_items(folder := scratch / f"answers-{number}", answers)
        made.append((folder, sum(right) / ITEMS))
    return made


def _run(folder: Path, answers: list[tuple[Path, float]] | None) -> Path:
    run = Run(folder, "b")
    for step in range(1, CHECKPOINTS + 1):
        source, score = answers[step % _DISTINCT] if answers else (None, 0.5 + step % _DISTINCT / 100)
        save = run.save(step, repo="acme/model", progress={"loss": 1 / step})
        if source:
            shutil.copytree(source, run.job_folder(save, "b"), copy_function=os.link)
        run.job(save, "b", {"acc": score}, stderr={"acc": 0.005})
    return folder
