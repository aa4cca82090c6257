"""Finds a process of an earlier release that works in an output folder. It would not understand the new records."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from onsave.base.errors import BadInput
from onsave.base.liveness import is_alive
from onsave.jobs.folder import STARTED, recorded_outcome
from onsave.ledger.lease import Lease
from onsave.ledger.ledger import Ledger
from onsave.migration.format_1 import names_a_moved_module

MIGRATION_LEASE = "migration.lease"
_WATCH_SECONDS = 12  # longer than two beats of any process
_OLDEST_SIGN = 120  # seconds; a file that was last touched before that is a leftover, even if clocks differ


def other_job_folders(ledger: Ledger) -> list[Path]:
    """Those of follow-up and training jobs that have not ended."""
    folders = [*ledger.root.glob("follow-ups/*/"), *ledger.root.glob("launches/*/")]
    return [folder for folder in folders if not recorded_outcome(folder)]


def require_no_earlier_process(ledger: Ledger, is_migrated: Callable[[], bool]) -> None:
    """Today's processes migrate a folder before they work in it. So any other that is at work is an earlier one."""
    signs, commands = _signs_of_life(ledger), _earlier_commands(ledger)
    deadline, found = time.monotonic() + _WATCH_SECONDS, _local_worker(ledger)
    while not (is_migrated() or Lease(ledger.root / MIGRATION_LEASE).is_held()):
        changed = (path for path, seen in signs.items() if _time_of(path) not in (seen, None))
        found = found or next((f"the process that writes {path}" for path in changed), None)
        commands = [process for process in commands if is_alive(process)]
        is_over = time.monotonic() > deadline
        if found := found or (f"process {commands[0].pid} on {socket.gethostname()}" if commands and is_over else None):
            raise BadInput(
                f"an earlier onsave is still working in {ledger.output_dir}: {found}. Its records cannot be converted "
                "meanwhile.\nWait until that has ended, or stop it, and run this command again. Nothing is lost by "
                "stopping a worker or `onsave sync`. `status` and `report` work already."
            )
        if is_over or not (commands or any(_time_of(path) for path in signs)):
            return
        time.sleep(0.2)


def _signs_of_life(ledger: Ledger) -> dict[Path, int | None]:
    """The files that a live process touches every few seconds, on any host, each with its time."""
    leases = [path for path in ledger.root.glob("*.lease") if Lease(path).is_held() and not Lease(path).is_held_here()]
    jobs = [folder / STARTED for folder in other_job_folders(ledger) if names_a_moved_module(folder)]
    times = {path: _time_of(path) for path in (*leases, *[ledger.activity] * ledger.is_worked_on(), *jobs)}
    return {path: seen for path, seen in times.items() if seen and abs(time.time() - seen / 1e9) < _OLDEST_SIGN}


def _local_worker(ledger: Ledger) -> str | None:
    with suppress(psutil.Error):
        if (
            (note := ledger.worker.read())
            and note.pid
            and "onsave.pipeline.worker" in (words := psutil.Process(note.pid).cmdline())
        ):
            return (
                f"its worker, process {note.pid} on {socket.gethostname()}" if str(ledger.output_dir) in words else None
            )
    return None


def _earlier_commands(ledger: Ledger) -> list[psutil.Process]:
    """`sync` and `bench` on this folder that began before this process. The first release's left no sign of life."""
    this, found = psutil.Process(), []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, ValueError):
            words = process.cmdline()
            is_command = any(Path(one).name == "onsave" and two in ("sync", "bench") for one, two in pairwise(words))
            if is_command and process.create_time() < this.create_time() and process not in this.parents():
                paths = (Path(process.cwd(), word).resolve() for word in words)
                found += [process] * (ledger.output_dir.resolve() in paths)
    return found


def _time_of(path: Path) -> int | None:
    return Lease(path).renewed_at()
