"""A copy of a run's folder that trains on is another run."""

import shutil

import pytest

from onsave import OnsaveError
from onsave.ledger.ledger import Ledger
from onsave.run import startup
from onsave.run.startup import fetch_state
from tests.support.rig import value_in
from tests.support.runs import REPO, branch, probe


@pytest.fixture
def original(rig, hub):
    run = rig(hub_model_id=REPO, resume_from_hub=True)
    run.save(1)
    run.save(2)
    run.upload()
    return run


def test_a_copy_is_refused_and_can_fork(original, hub, tmp_path):
    copy, before = original.copy_to(tmp_path / "copy"), dict(hub.repos[REPO].branches)
    with pytest.raises(OnsaveError, match=r"is a copy of .*set another hub_model_revision"):
        copy.restart(1)
    copy.restart(1, hub_model_revision="fork").save(2, value=20)
    copy.upload()
    assert value_in(hub.read(REPO, branch(2, "fork"))["model.safetensors"]) == 20
    with pytest.raises(OnsaveError, match="belongs to another run"):
        copy.restart(2, hub_model_revision="main")
    assert hub.repos[REPO].branches.items() >= before.items()
    original.restart(2)


def test_a_moved_run_goes_on(original, tmp_path):
    moved = original.copy_to(tmp_path / "moved")
    shutil.rmtree(original.out)
    startup.fetch_state(moved.ledger, moved.settings)
    moved.restart(2).save(3)
    moved.upload()
    assert moved.states()[-1] == (3, "published") and moved.ledger.read_run().run_id == "a" * 32


def test_of_two_copies_that_cannot_see_each_other_the_second_to_train_on_is_refused(original, hub, tmp_path):
    copy = original.copy_to(tmp_path / "copy")
    original.out.rename(hidden := tmp_path / "on another machine")
    copy.restart(2).save(3, value=30)
    copy.upload()
    hidden.rename(original.out)

    with pytest.raises(OnsaveError, match="saved by another copy"):
        startup.fetch_state(original.ledger, original.settings)
    with pytest.raises(OnsaveError, match="published from another copy"):
        original.restart(2)
    original.save(3, value=31)  # as if it had been training all along
    original.upload()
    assert "another copy" in original.entry(3).reason
    assert {value_in(hub.read(REPO, name)["model.safetensors"]) for name in (branch(3), "main-state")} == {30}


def test_one_run_may_return_to_a_host_whose_disk_is_behind(original, tmp_path):
    shutil.copytree(original.out, first_disk := tmp_path / "first disk")
    original.save(3)
    original.upload()
    shutil.rmtree(original.out)
    first_disk.rename(original.out)
    startup.fetch_state(original.ledger, original.settings)
    original.restart(3)
    assert original.states() == [(1, "published"), (2, "published"), (3, "published")]


def test_a_copy_touches_neither_the_branches_nor_the_jobs_of_the_original(rig, hub, tmp_path):
    run = rig(hub_model_id=REPO, benchmarks=[probe()], best_branch={"by": "probe/m"})
    run.save(1)
    run.save(2)
    run.score({1: 0.5})
    copy = run.copy_to(tmp_path / "copy")
    copy.queue = run.queue
    copy.upload()
    assert "main-best" not in hub.repos[REPO].branches
    (queued,) = run.queue.active()
    copy.restart(1, hub_model_revision="fork").save(2, value=20)
    copy.score({})
    assert queued in run.queue.active()


def test_a_start_that_died_after_its_download_is_not_taken_for_a_copy(rig, hub, tmp_path):
    (run := rig(hub_model_id=REPO, resume_from_hub=True, publish_every=10)).save(3)
    run.upload()
    for _ in range(2):
        startup.fetch_state(Ledger(tmp_path / "new"), run.settings)
    assert (tmp_path / "new" / "checkpoint-3").is_dir()


@pytest.mark.parametrize("then", ["sync", "resume"])
def test_a_save_that_another_disk_has_trained_again_does_not_replace_that_one(rig, hub, tmp_path, then):
    run = rig(hub_model_id=REPO, resume_from_hub=True, callbacks=["push_to_hub_revision", "auto_resume"])
    run.save(10)
    run.upload()
    run.save(20, value=-1)
    shutil.rmtree(run.entry(20).state_pin)
    run.out.rename(tmp_path / "first disk")  # preempted before the upload
    fetch_state(run.ledger, run.settings)
    run.restart(10).save(20)
    run.save(30)
    run.upload()
    shutil.rmtree(run.out)
    (tmp_path / "first disk").rename(run.out)
    if then == "resume":
        fetch_state(run.ledger, run.settings)
    run.upload()
    assert value_in(hub.read(REPO, branch(20))["model.safetensors"]) == 20
    assert "on another disk" in run.entry(20).reason if then == "sync" else run.entry(20).state == "published"
