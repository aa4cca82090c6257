import ctypes
import os
import subprocess
import sys

import pytest

from tests.support import ranks, runs
from tests.support.needs import missing
from tests.support.runs import REPO, probe
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

CLONE_NEWNET = 0x40000000


def test_training_without_sbatch_or_network_gets_its_curve_from_a_watcher(out, hub, slurm):
    if os.geteuid():
        missing("a network namespace needs root")
    offline = "import os; assert os.path.exists(os.environ['ONSAVE_MODEL_DIR'] + '/model.safetensors')"
    keys = {"callbacks": ["push_to_hub_revision", "auto_resume"], "hub_model_id": REPO, "worker": False}
    keys["benchmarks"] = [probe(before=offline)]

    def train(die_at):
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        os.environ.update(PATH="/nowhere", SLURM_JOB_ID="1", HF_TOKEN="")
        events = {"on_step_begin": lambda step: step == die_at and runs.die()}
        runs.train(out, keys, {"max_steps": 6, "save_total_limit": 1}, events=events)

    with subprocess.Popen([sys.executable, "-m", "onsave", "sync", out, "--watch"]) as watcher:
        try:
            first = ranks.Ranks(train, 3)
            assert first.join() == [-9] and "warning" not in first.output and "--watch" in first.output
            wait_until(lambda: runs.published(out))
            assert watcher.poll() is None
            ranks.run(train, None)
            assert watcher.wait(600) == 0
        finally:
            watcher.kill()
    runs.assert_right_revisions(out, [2, 4, 6])
    runs.assert_one_job_each(out, hub, slurm)
    assert not list(out.glob("_onsave/steps/*/*/export")) and not (out / "_onsave" / "worker.json").exists()
