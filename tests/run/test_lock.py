import os
import socket
import time

import pytest

from onsave.ledger import lease
from onsave.run.lock import lock, unlock
from tests.support import runs
from tests.support.waiting import wait_until

KEYS = {"callbacks": ["push_to_hub_revision", "auto_resume"]}


@pytest.mark.slow
def test_a_second_live_training_is_refused_and_a_restart_is_not(out):
    first = runs.start(out, KEYS, events={"on_step_begin": lambda step: step == 2 and time.sleep(600)})
    wait_until(lambda: (out / "checkpoint-2").exists() and runs.published(out))
    worker = runs.worker_of(out)
    second = runs.start(out, KEYS, world=2)
    assert all(second.join()) and f"another training is running in {out}" in second.output
    assert runs.worker_of(out) == worker and not (out / "checkpoint-4").exists()

    first.processes[0].kill()
    first.join()
    runs.run(out, KEYS)
    runs.assert_right_revisions(out, [2, 4])


def test_a_requeue_on_another_host_waits_out_the_old_lease(out, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 0.1)
    lock(out)
    left = (path := out / "_onsave" / "training.lease").read_text()
    unlock(out)
    assert not path.parent.exists()
    path.parent.mkdir()
    path.write_text(left.replace(socket.gethostname(), "another-host"))
    assert lease.Lease(path).holder == f"process {os.getpid()} on another-host"
    lock(out)
    assert lease.Lease(path).holder == f"process {os.getpid()} on {socket.gethostname()}"
    unlock(out)
