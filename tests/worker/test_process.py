import os

import psutil
import pytest

from onsave.base.processes import in_background
from onsave.ledger.notes import WorkerNote
from onsave.worker.process import work
from tests.support.commands import recipe  # noqa: F401
from tests.support.runs import REPO
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_a_waiting_worker_takes_up_a_new_drain_timeout(rig, hub, cli, recipe):  # noqa: F811
    (run := rig(hub_model_id=REPO, drain_timeout=3600, keep={"last": 1})).save(1)
    hub.fail(status=503)
    run.ledger.worker.write(WorkerNote(owner="test", pid=os.getpid(), draining=True))
    worker = in_background(lambda: work(run.ledger, psutil.Process(), "test"))
    wait_until(lambda: run.entry(1).upload.error)
    assert not worker.done()
    assert cli("prune", run.out, "--config", recipe(drain_timeout=0), "--yes")[0] == 0
    worker.result(60)
    assert run.states() == [(1, "pending")]
