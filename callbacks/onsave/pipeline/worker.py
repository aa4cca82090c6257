"""The process that publishes beside training: `python -m onsave.pipeline.worker OUTPUT_DIR TRAINER_PID OWNER`."""

import os
import signal
import sys
from pathlib import Path

import psutil

from onsave.base.logging import logger, logging_to
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import WorkerNote


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def work(ledger: Ledger, trainer: psutil.Process, owner: str) -> None:
    from onsave.ledger.backlog import Backlog, Goal
    from onsave.pipeline.reconcile import reconcile
    from onsave.settings.parse import stored_settings

    def exit_if_replaced(*_: object) -> None:
        """The worker of an earlier start may hold an old token or hang in a call, so the new worker takes over."""
        if not ledger.exists() or ((note := ledger.worker.read()) and note.owner != owner):
            sys.exit()

    def is_training() -> bool:
        exit_if_replaced()
        return is_alive(trainer) and not ((note := ledger.worker.read()) and note.draining)

    timeout = stored_settings(ledger.read_run().settings).drain_timeout
    reached = reconcile(ledger, Goal.LOCAL_JOBS_ENDED, timeout, is_training=is_training, show=exit_if_replaced)
    exit_if_replaced()
    if reached and Backlog(ledger).unsubmitted:  # over `max_jobs`: nobody else would submit them
        ledger.worker.write(WorkerNote(owner=owner, pid=os.getpid(), draining=True, stays=True))
        reconcile(ledger, Goal.ALL_JOBS_ENDED, timeout, show=exit_if_replaced)
        exit_if_replaced()
    ledger.worker.remove()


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
    with logging_to((ledger := Ledger(Path(output_dir))).worker_log, terminal=False):
        logger.debug(f"the worker has started, for the training process {trainer_pid}")
        try:
            work(ledger, trainer, owner)
        except SystemExit as stop:
            os._exit(int(stop.code or 0))
        except Exception as error:
            logger.error(f"the worker has failed: {error}", exc_info=True)
            os._exit(1)
    os._exit(0)  # an abandoned upload still has threads, which a normal exit would wait for


if __name__ == "__main__":
    main()
