"""A real worker on a long run, with strace counting the calls that name a file or list a folder."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

from onsave.ledger.measure import Measure
from onsave.ledger.notes import WorkerNote
from onsave.ledger.records import Assignment, Attempt, Result, SaveRecord, TrainingRecord
from onsave.ledger.save import Save
from tests.support.needs import missing
from tests.support.rig import Rig
from tests.support.runs import probe
from tests.support.waiting import wait_until


def long_run(out, checkpoints, benchmarks=1, **keys):
    """Each checkpoint is published, and has its scores."""
    run = Rig(out, benchmarks=[probe(f"probe{number}") for number in range(benchmarks)], **keys)
    current, training = run.ledger.read().benchmarks, TrainingRecord(training_id="t")
    run.ledger.write_training(training)
    for step in range(1, checkpoints + 1):
        branch, files = run.settings.branch(step), {f"file{number}": [1, 2, 3] for number in range(6)}
        plans = {name: benchmark.plan for name, benchmark in current.items()}
        record = SaveRecord(
            step=step, save_id="0", sequence=step, training="t", revision=branch, files=files, plans=plans
        )
        run.ledger.write_save(record)
        save = Save.of(run.ledger.folder_of(step, record.save_id), record)
        run.ledger.write_publication(save, run.store.publication_of(branch, f"{step:040}"))
        for name, benchmark in current.items():
            job, definition = f"{name}-{step}", benchmark.definition
            assigned = {name: Assignment(request=0, number=0, plan=benchmark.plan, definition=definition, folder=job)}
            attempt = Attempt(
                name=job, sequence=step, run_id="a" * 32, benchmarks=assigned, scheduler="local", job_id="1"
            )
            run.ledger.write_attempt(save, replace(attempt, state="succeeded"))
            measure = Measure(definition=definition)
            run.ledger.write_result(
                save, Result(benchmark=name, sequence=step, folder=job, measure=measure, scores={"step": step})
            )
    return run


class WatchedWorker:
    def __init__(self, run, checkpoints, process):
        self._run, self._step, self._process, self._started = run, checkpoints, process, time.monotonic()

    def paths_for_a_new_save(self):
        """From the save until its scores are in the log of events."""
        self._step += 1
        with self._traced() as calls:
            self._run.save(self._step, rotate=True)
            self.wait_for_scores()
        return calls

    def paths_when_idle(self, seconds):
        with self._traced() as calls:
            time.sleep(seconds)
        return calls

    def sweeps_since_start(self):
        return int((time.monotonic() - self._started) / 30)

    def wait_for_scores(self):
        log, line = self._run.ledger.root / "events.jsonl", f'"event": "scored", "step": {self._step},'
        wait_until(lambda: log.exists() and log.read_text().count(line) == len(self._run.settings.benchmarks))
        wait_until(lambda: not list(self._run.ledger.root.glob("*.lease")))

    @contextmanager
    def _traced(self):
        """Only the worker's threads, and not the jobs that it starts."""
        calls, trace = [], self._run.out / "trace"
        threads = [f"--attach={thread}" for thread in os.listdir(f"/proc/{self._process.pid}/task")]  # noqa: PTH208
        argv = ["strace", "--trace=%file,getdents64", "--string-limit=300", f"--output={trace}", *threads]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as strace:
            for _ in threads:
                strace.stderr.readline()  # it has attached
            try:
                yield calls
            finally:
                strace.terminate()
        lines = trace.read_text().splitlines()
        calls += [line for line in lines if re.match(r"\d+ +\w+\(", line) and "AT_EMPTY_PATH" not in line]  # not fstat


@contextmanager
def watched_worker(out, checkpoints, benchmarks=1):
    if not shutil.which("strace"):
        missing("needs strace")
    run = long_run(out, checkpoints, benchmarks)
    run.ledger.worker.write(WorkerNote(owner="owner"))
    argv = [sys.executable, "-m", "onsave.worker.process", str(out), str(os.getpid()), "owner"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
        try:
            worker = WatchedWorker(run, checkpoints, process)
            worker.wait_for_scores()
            worker.paths_for_a_new_save()  # the first also imports modules, and clears away working files
            yield worker
        finally:
            process.terminate()
