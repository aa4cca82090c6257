"""The parts of a run's start and end in which the Trainer's versions differ."""

from functools import partial

import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, default_data_collator

import onsave
from onsave.base.errors import BadInput
from onsave.checkpoints.layout import folders_in
from tests.support import runs, tiny
from tests.support.resuming import Hook, assert_resumes_exactly, assert_same, finish, only_checkpoint

pytestmark = pytest.mark.stacks


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(tiny.dataset(12))


def noisy(rows):
    batch = default_data_collator(rows)
    batch["input_ids"][:, 0] = torch.randint(3, 30, ())
    return batch


def make(output_dir, data=None, **arguments):
    """An epoch has four steps, and the last is short."""
    arguments = {"max_steps": 10, "save_steps": 1, "gradient_accumulation_steps": 2, **arguments}
    return Trainer(
        tiny.model(attention_dropout=0.1, num_hidden_layers=1),
        tiny.arguments(output_dir, **arguments),
        train_dataset=data or tiny.dataset(14),
        eval_dataset=tiny.dataset(2),
        data_collator=noisy,
    )


@pytest.mark.parametrize("data", [None, Stream()], ids=["rows", "stream"])
def test_a_resume_within_and_between_epochs_is_exact(tmp_path, data):
    assert_resumes_exactly(partial(make, data=data, eval_strategy="epoch"), tmp_path, (3, 4, 6))


def test_the_short_last_step_of_a_resumed_epoch_scales_its_loss_as_usual(tmp_path):
    def averaging(output_dir):
        trainer = make(output_dir, max_steps=5, max_grad_norm=0)
        trainer.model_accepts_loss_kwargs = False  # as in DPO: the Trainer divides by the number of batches
        return trainer

    assert_resumes_exactly(averaging, tmp_path, (2,))


def test_a_resume_takes_the_batch_size_of_this_run(tmp_path):
    finish(make(tmp_path, max_steps=2))
    with pytest.raises(BadInput, match=r"global batch of 4, and this run has 8.*gradient_accumulation_steps: 1"):
        finish(make(tmp_path, per_device_train_batch_size=4))

    trainer = make(tmp_path, max_steps=3, per_device_train_batch_size=4, gradient_accumulation_steps=1)

    assert finish(trainer)[1] == [3]
    assert trainer.callback_handler.train_dataloader.batch_sampler.batch_size == 4


def test_a_run_that_has_ended_trains_no_step(tmp_path):
    weights, _ = finish(make(tmp_path, max_steps=3, save_steps=2))

    again, trained = finish(make(tmp_path, max_steps=3, save_steps=2))

    assert trained == []
    assert_same(again, weights)


def test_an_early_stop_stays_when_only_the_best_checkpoint_is_kept(tmp_path):
    def stopping():
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "eval_strategy": "steps"}
        trainer = make(tmp_path, eval_steps=1, save_total_limit=1, learning_rate=0, **best)
        trainer.add_callback(EarlyStoppingCallback(2))
        return trainer

    trained = finish(stopping(), ("auto_resume", "async_checkpoint"))[1]

    assert len(trained) < 10 and trained[-1] not in folders_in(tmp_path)
    assert finish(stopping())[1] == []


def test_asynchronous_saves_keep_save_total_limit(tmp_path):
    finish(make(tmp_path / "a", max_steps=5, save_total_limit=2), ("async_checkpoint",))

    assert list(folders_in(tmp_path / "a")) == [4, 5]
    assert finish(make(only_checkpoint(tmp_path / "a", 4, tmp_path / "b"), max_steps=5))[1] == [5]


@pytest.mark.parametrize("added_late", [False, True])
def test_a_last_step_between_two_saves_is_published(tmp_path, added_late):
    trainer = make(tmp_path, save_steps=2)
    stop = Hook(on_step_end=lambda state, control: setattr(control, "should_training_stop", state.global_step == 3))
    trainer.add_callback(stop)
    if added_late:
        trainer.add_callback(onsave.PushToHubRevisionCallback(scheduler="local"))
    else:
        onsave.attach(trainer, scheduler="local")

    trainer.train()
    onsave.attach(trainer, []).wait()

    assert list(runs.published(tmp_path)) == [2, 3]


def test_weights_that_are_not_safetensors_are_refused_before_step_1(tmp_path):
    if not hasattr(tiny.arguments(tmp_path), "save_safetensors"):
        pytest.skip("this transformers always saves safetensors")
    with pytest.raises(BadInput, match="Remove save_safetensors"):
        finish(make(tmp_path, save_safetensors=False))
