"""Prevents two trainings from running in one output folder at the same time."""

import atexit
import os
import time
from contextlib import suppress
from pathlib import Path

from onsave.base.errors import BadInput
from onsave.base.logging import logger
from onsave.ledger.lease import LEASE_SECONDS, Lease
from onsave.ledger.ledger import Ledger

_held: dict[tuple[int, Path], Lease] = {}  # by process and folder


def lock(output_dir: Path) -> None:
    """On rank 0. Lock the folder. Raises if another process trains in it, and waits for a dead one's lock to expire."""
    key, root = (os.getpid(), output_dir.resolve()), Ledger(output_dir).root
    if key in _held:
        return
    with suppress(OSError):  # preflight reports a folder that cannot be written to
        root.mkdir(parents=True, exist_ok=True)
        lease = Lease(Ledger(output_dir).training_lease)
        first_seen, deadline = lease.renewed_at(), time.monotonic() + 2 * LEASE_SECONDS
        announce_at = time.monotonic() + 5
        while not lease.acquire(timeout=0.5):
            if lease.renewed_at() not in (first_seen, None) or time.monotonic() > deadline:
                raise BadInput(
                    f"another training is running in {output_dir} ({lease.holder or 'unknown process'}). "
                    "Stop it, or use another output_dir."
                )
            if time.monotonic() > announce_at:
                logger.info(f"waiting up to {LEASE_SECONDS} s, to be sure that {lease.holder} has stopped training.")
                announce_at = deadline
        _held[key] = lease


def unlock(output_dir: Path) -> None:
    if lease := _held.pop((os.getpid(), output_dir.resolve()), None):
        lease.release()
        with suppress(OSError):
            Ledger(output_dir).root.rmdir()  # only if it is empty, as in a run that publishes nothing


@atexit.register
def _unlock_all() -> None:
    for _, output_dir in list(_held):
        unlock(output_dir)
