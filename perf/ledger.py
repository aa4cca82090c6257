"""What reading a long run costs, and what onsave adds to the start of every interpreter."""

import site
import subprocess
import sys
from pathlib import Path

from onsave.ledger.ledger import Ledger
from onsave.ledger.records import JobRecord, PushRecord, RunRecord, SaveRecord
from onsave.ledger.view import Entry
from onsave.pipeline.reconcile import lanes_of
from perf.measure import ROUNDS, Row, interleave, process_cost, seconds

BENCHMARKS = [f"benchmark{number}" for number in range(5)]
_READ_PATH_FILE = "import site, sys, time; t = time.perf_counter(); site.addpackage(*sys.argv[1:], set()); " + (
    "print(1000 * (time.perf_counter() - t))"
)


def measure(scratch: Path, scale: int) -> list[Row]:
    size = 200 * scale
    long, short = _finished_run(scratch / "long", size), _finished_run(scratch / "short", size // 10)
    status = interleave({"long": lambda: _status(long), "short": lambda: _status(short)}, 3 * ROUNDS)
    idle = interleave({"long": lambda: _idle_pass(long), "short": lambda: _idle_pass(short)}, 3 * ROUNDS)
    sizes, peer, target = (
        f"{size:,} checkpoints with 5 benchmarks",
        f"the same at {size // 10}",
        "at most 10, under 2 s",
    )
    rows = [
        Row(f"`onsave status`, whole process, {sizes}", "s", status["long"], peer, status["short"], target),
        Row(f"Idle reconcile pass, {sizes}", "s", idle["long"], peer, idle["short"], target),
    ]
    return [*rows, _hook(scratch)] if scale == 1 else rows


def _finished_run(folder: Path, checkpoints: int) -> Ledger:
    ledger = Ledger(folder)
    ledger.write_run(RunRecord(run_id="0" * 32, settings={"callbacks": ["push_to_hub_revision"]}, cwd=str(folder)))
    for step in range(1, checkpoints + 1):
        branch, files = f"main-step-{step:09d}", {f"file{number}": [1, 2, 3] for number in range(6)}
        plans = dict.fromkeys(BENCHMARKS, "0" * 16)
        ledger.write_save(
            save := SaveRecord(step=step, save_id="0", saved_at=step, revision=branch, files=files, plans=plans)
        )
        entry = Entry(ledger.folder_of(step, save.save_id), save)
        ledger.write_push(entry, PushRecord(state="published", repo="acme/model", revision=branch, commit="0" * 40))
        for name in BENCHMARKS:
            ledger.write_job(entry, JobRecord(benchmark=name, name=f"{name}-{step}", state="done", scores={"acc": 0.5}))
    return ledger


def _status(ledger: Ledger) -> float:
    return process_cost([Path(sys.executable).with_name("onsave"), "status", ledger.output_dir])[0]


def _idle_pass(ledger: Ledger) -> float:
    lanes = lanes_of(ledger)

    def one_pass() -> None:
        for lane in lanes:
            lane.advance(ledger.read(), last_pass=False)

    one_pass()  # the first also clears away working files
    return seconds(one_pass)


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
