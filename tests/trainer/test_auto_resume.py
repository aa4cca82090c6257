"""auto_resume in one process."""

import os
import shutil

import cloudpickle
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer

from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import files_in
from onsave.checkpoints.stamp import STAMP
from onsave.trainer.auto_resume import AutoResumeCallback
from tests.support import ranks, tiny
from tests.support.resuming import Trap, assert_same, killed, make_trainer, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, train(folder)


@pytest.fixture
def stopped(unbroken, tmp_path):
    """The run as it was after step 4."""
    return shutil.copytree(unbroken[0], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-6", "_*"))


@pytest.mark.parametrize("kind", ["dense", "tied", "moe", "lora"])
def test_a_killed_run_ends_as_an_unbroken_one(kind, tmp_path):
    killed(train, tmp_path / "run", kind, kill_at=5)
    resumed = train(tmp_path / "run", kind)
    assert resumed["start"] == 4
    assert_same(resumed["last"], train(tmp_path / "stock", kind, callbacks=())["last"])


@pytest.mark.parametrize("stamped", [True, False])
@pytest.mark.parametrize("harm", ["missing", "short"])
def test_any_one_file_may_be_missing_or_short(harm, stamped, unbroken, stopped, tmp_path, capsys):
    if not stamped:
        (stopped / "checkpoint-4" / STAMP).unlink()
    for number, name in enumerate(files_in(stopped / "checkpoint-4")):
        run = shutil.copytree(stopped, tmp_path / str(number))
        path = run / "checkpoint-4" / name
        path.unlink() if harm == "missing" else os.truncate(path, path.stat().st_size // 2)
        resumed = train(run)
        assert_same(resumed["last"], unbroken[1]["last"])
        assert resumed["start"] == 4 or name in capsys.readouterr().err.partition("skipping checkpoint-4")[2]


def test_it_stops_if_every_checkpoint_is_damaged(stopped):
    (stopped / "checkpoint-2/optimizer.pt").unlink()
    (stopped / "checkpoint-4/scheduler.pt").unlink()
    with pytest.raises(OnsaveError, match=r"(?s)checkpoint-4: scheduler.pt is missing.*checkpoint-2: optimizer.pt"):
        train(stopped)


def test_a_finished_run_trains_no_further(unbroken, tmp_path):
    again = train(shutil.copytree(unbroken[0], tmp_path / "run"))
    assert (again["end"], again["samples"]) == (6, {})
    assert_same(again["last"], unbroken[1]["last"])


@pytest.mark.parametrize("given", [True, "true", False])
def test_resume_from_checkpoint_as_a_switch_changes_nothing(given, stopped, tmp_path):
    assert train(tmp_path / "empty", resume=given)["start"] == 0
    assert train(stopped, resume=given)["start"] == 4


def test_a_named_checkpoint_of_this_run_is_a_rollback(stopped, unbroken):
    resumed = train(stopped, resume=str(stopped / "checkpoint-2"))
    assert resumed["start"] == 2
    assert_same(resumed["last"], unbroken[1]["last"])


@pytest.mark.parametrize("callbacks", [["auto_resume"], ["auto_resume", "async_checkpoint"]])
@pytest.mark.parametrize("stamped", [True, False])
def test_a_restart_after_a_rollback_goes_on_with_the_new_line(callbacks, stamped, stopped):
    if not stamped:
        (stopped / "checkpoint-4" / STAMP).unlink()
    train(stopped, resume=str(stopped / "checkpoint-2"), callbacks=callbacks, max_steps=3)
    assert train(stopped)["start"] == 3


def test_a_checkpoint_from_elsewhere_only_starts_the_run(stopped, tmp_path):
    elsewhere = {"resume_from_checkpoint": str(stopped / "checkpoint-2")}
    assert train(tmp_path / "new", **elsewhere)["start"] == 2
    assert train(tmp_path / "new", **elsewhere)["start"] == 6
    with pytest.raises(BadInput, match="no such folder"):
        train(tmp_path / "other", resume=str(tmp_path / "checkpoint-9"))


@pytest.mark.parametrize("stamped", [True, False])
def test_another_global_batch_is_refused_with_the_remedy(stamped, stopped):
    if not stamped:
        (stopped / "checkpoint-4" / STAMP).unlink()
    with pytest.raises(BadInput, match=r"global batch of 12, and this run has 4.*gradient_accumulation_steps: 3"):
        train(stopped, per_device_train_batch_size=4)
    with pytest.raises(BadInput, match=r"gradient_accumulation_steps: 1"):
        train(stopped, gradient_accumulation_steps=2)
    with pytest.raises(BadInput, match="per_device_train_batch_size: 4 and gradient_accumulation_steps: 3"):
        train(stopped, per_device_train_batch_size=8)
    assert train(stopped, per_device_train_batch_size=4, gradient_accumulation_steps=3)["start"] == 4


@pytest.mark.parametrize(("kind", "complaint"), [("moe", "which the model does not have"), ("lora", "does not fit")])
def test_another_model_is_refused(kind, complaint, stopped):
    with pytest.raises(BadInput, match=complaint):
        train(stopped, kind)


def test_a_missing_tensor_is_refused(stopped):
    path = stopped / "checkpoint-4/model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if name != "lm_head.weight"}, path)
    (stopped / "checkpoint-4" / STAMP).unlink()
    with pytest.raises(BadInput, match=r"it lacks lm_head\.weight"):
        train(stopped)


def test_pickled_code_is_not_run(stopped, tmp_path):
    torch.save(Trap(tmp_path / "sprung"), stopped / "checkpoint-4/optimizer.pt")
    (stopped / "checkpoint-4" / STAMP).unlink()
    with pytest.raises(OnsaveError, match=r"optimizer\.pt holds something other than tensors"):
        train(stopped)
    assert not (tmp_path / "sprung").exists()


def test_a_subclass_still_reads_its_own_files(stopped):
    class Own(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            with open(os.path.join(checkpoint, "own.txt")) as file:  # noqa: PTH118, PTH123
                self.own = file.read()

    (stopped / "checkpoint-4/own.txt").write_text("kept")
    arguments = tiny.arguments(stopped, per_device_train_batch_size=12)
    trainer = Own(tiny.model(), arguments, train_dataset=tiny.dataset(), callbacks=[AutoResumeCallback()])
    trainer.train()
    assert trainer.own == "kept"


def test_save_only_model_is_refused(tmp_path):
    with pytest.raises(BadInput, match="save_only_model"):
        make_trainer(tmp_path, save_only_model=True)


def test_the_trainer_can_be_sent_to_another_process(stopped):
    def send():  # in a fresh process: accelerate keeps unpicklable state from earlier trainers
        trainer = make_trainer(stopped, callbacks=("auto_resume", "async_checkpoint"))
        received = cloudpickle.loads(cloudpickle.dumps(trainer))
        received.train()
        return received.state.global_step, trainer.state.global_step

    assert ranks.run(send) == [(6, 0)]
