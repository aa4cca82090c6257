import errno
import os
import shutil

from onsave.intake.intake import Intake
from tests.support.rig import Rig
from tests.support.runs import REPO


def test_saving_a_step_again_leaves_its_pin_as_it_was(rig):
    from onsave.checkpoints.pin import prepare_rewrite

    run = rig()
    run.save(1, value=10)
    prepare_rewrite(run.out / "checkpoint-1")
    (run.write(1, value=20) / "trainer_state.json").unlink()  # killed before the save was whole
    Intake(run.ledger).adopt()
    run.upload()
    assert run.local_value(1) == 10


def test_a_run_that_was_copied_elsewhere_is_finished_there(rig, tmp_path):
    run = rig()
    run.save(1)
    run.save(2, rotate=True)
    shutil.copytree(run.out, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(run.out)
    moved = Rig(tmp_path / "copy")
    Intake(moved.ledger).adopt()
    moved.upload()
    assert moved.states() == [(1, "published"), (2, "published")]


def test_it_works_without_hard_links(rig, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    run = rig()
    run.save(1)
    run.save(2, rotate=True)
    run.upload()
    assert [run.local_value(1), run.local_value(2)] == [1, 2]


def test_checkpoints_that_were_there_before_a_new_run_are_not_published_as_its_own(rig):
    run = rig()
    run.write(1)
    run.write(2)
    Intake(run.ledger).skip_existing(beyond=1)
    Intake(run.ledger).adopt()
    assert run.states() == [(1, "pending"), (2, "skipped")]


def test_a_step_that_was_saved_again_without_onsave_is_adopted_as_a_new_save(rig):
    (run := rig()).save(1, value=10)
    os.utime(run.write(1, value=20) / "onsave-checkpoint.json", (0, 0))
    Intake(run.ledger).adopt()
    run.upload()
    assert run.states() == [(1, "superseded"), (1, "published")] and run.local_value(1) == 20


def test_the_training_state_has_its_own_cadence_but_the_last_and_a_preempted_one_always_go(rig, hub):
    run = rig(hub_model_id=REPO, resume_from_hub=True, state_every=2)
    for step in (1, 2, 3):
        run.save(step)
    run.intake.keep_newest_state()
    run.save(5)
    run.save(7)
    run.intake.mark_last(run.entry(7))
    assert [entry.step for entry in run.ledger.read().unsent_states] == [2, 3, 7]
