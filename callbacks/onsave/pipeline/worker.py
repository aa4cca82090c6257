"""The process that publishes beside training: `python -m onsave.pipeline.worker OUTPUT_DIR TRAINER_PID OWNER`."""

import os
import signal
import sys
from pathlib import Path

import psutil

from onsave.base.logging import logging_to
from onsave.ledger.ledger import Ledger

NOTE = "worker"  # names the trainer whose worker is wanted, and says when no more checkpoints will come


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def work(ledger: Ledger, trainer: psutil.Process, owner: str) -> None:
    from onsave.pipeline.backlog import Goal
    from onsave.pipeline.reconcile import reconcile
    from onsave.settings.parse import stored_settings

    def make_way(*_: object) -> None:
        """An orphan may hold an old token or hang in a call, so it leaves the work to the next run's worker."""
        if not ledger.exists() or ledger.read_note(NOTE).get("owner", owner) != owner:
            sys.exit()

    def more_to_come() -> bool:
        make_way()
        return is_alive(trainer) and not ledger.read_note(NOTE).get("draining")

    patience = stored_settings(ledger.read_run().settings).drain_timeout
    reconcile(ledger, Goal.LOCAL_JOBS_ENDED, patience, more_to_come=more_to_come, show=make_way)
    make_way()
    ledger.write_note(NOTE, None)


def main() -> None:
    output_dir, trainer_pid, owner, *flags = sys.argv[1:]
    if "--detach" in flags and os.fork():
        os._exit(0)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm's warning goes to every process, and is meant for training
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    trainer = psutil.Process(int(trainer_pid))
    print(os.getpid(), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.nice(5)
    try:
        with logging_to((ledger := Ledger(Path(output_dir))).worker_log, terminal=False):
            work(ledger, trainer, owner)
    except SystemExit as stop:
        os._exit(int(stop.code or 0))
    os._exit(0)  # an upload that was given up on still has threads, which a normal exit would wait for


if __name__ == "__main__":
    main()
