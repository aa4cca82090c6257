import shutil

import pytest

from onsave.jobs import job
from onsave.jobs.slurm import scheduler
from onsave.pipeline.follow_up import follow_up_scheduler
from onsave.run.disk import DiskGuard
from tests.support import runs
from tests.support.runs import REPO
from tests.support.waiting import wait_until


def guarded_saves(run, steps, rotate=True):
    guard = DiskGuard(run.ledger, run.settings.disk)
    for step in steps:
        guard.add(run.save(step, rotate=rotate), 0)
        guard.skip_until_it_fits()


def test_over_the_budget_the_oldest_is_skipped_loudly_and_on_record(rig, capsys, cli):
    run = rig(disk={"budget": 400})  # two of these checkpoints
    guarded_saves(run, [1, 2, 3])
    assert "step 1 is skipped" in capsys.readouterr().err
    assert run.states() == [(1, "skipped"), (2, "pending"), (3, "pending")]
    assert not run.entry(1).pin.exists() and "disk.budget" in cli("status", run.out)[1]


def test_the_newest_and_the_one_in_transit_are_never_skipped(rig):
    run = rig(disk={"budget": 1})
    guarded_saves(run, [1])
    run.entry(1).staging.mkdir()
    guarded_saves(run, [2, 3])
    assert run.states() == [(1, "pending"), (2, "skipped"), (3, "pending")]


@pytest.mark.parametrize(("rotate", "first"), [(True, "skipped"), (False, "pending")])
def test_under_the_floor_only_pins_that_hold_space_are_skipped(rig, tmp_path, rotate, first):
    run = rig(disk={"min_free": shutil.disk_usage(tmp_path).total * 2})
    guarded_saves(run, [1, 2], rotate)
    assert run.states() == [(1, first), (2, "pending")]


@pytest.mark.slow
def test_a_skipped_checkpoint_whose_folder_remains_is_published_on_request(rig, command):
    run = rig(disk={"budget": 1})
    guarded_saves(run, [1, 2], rotate=False)
    assert command("sync", run.out)[0] == 1
    assert command("sync", run.out, "--retry-failed")[0] == 0
    assert run.local_value(1) == 1


@pytest.mark.slow
def test_training_can_wait_instead(out, hub):
    hub.fail("lfs_put", freeze=True)
    keys = {"hub_model_id": REPO, "disk": {"budget": 1, "when_full": "wait"}}
    training = runs.start(out, keys, {"save_steps": 1, "save_total_limit": 1}, world=2)
    wait_until(lambda: "training waits for uploads" in training.output and hub.count("lfs_put"))
    assert runs.states(out) == [(1, "pending"), (2, "pending")]
    hub.recover()
    training.results()
    runs.assert_right_revisions(out, [1, 2, 3, 4])


def test_a_floor_that_no_skip_can_mend_is_a_warning(rig, tmp_path, capsys):
    guarded_saves(rig(disk={"min_free": shutil.disk_usage(tmp_path).total * 2}), [1, 2], rotate=False)
    assert "would free nothing" in capsys.readouterr().err


@pytest.mark.slow
def test_waiting_for_room_gives_way_to_a_preemption(out, hub):
    hub.fail("lfs_put", freeze=True)
    keys = {"hub_model_id": REPO, "disk": {"budget": 1, "when_full": "wait"}}
    training = runs.start(out, {**keys, "callbacks": ["push_to_hub_revision", "save_on_preemption"]}, {"save_steps": 1})
    wait_until(lambda: "training waits for uploads" in training.output)
    training.processes[0].terminate()
    assert training.join(120) == [75]
    runs.worker_of(out).kill()


def test_no_follow_up_job_is_trusted_with_a_disk_that_it_could_not_see(rig, monkeypatch):
    run = rig()
    monkeypatch.setattr(scheduler, "run_slurm", lambda *args, **options: "node1\nnode2\n")
    for kind, trusted in [("xfs", False), ("lustre", True)]:
        monkeypatch.setattr(job, "_file_system_type", lambda folder, kind=kind: kind)
        assert bool(follow_up_scheduler(run.ledger, run.settings, "slurm")) == trusted
