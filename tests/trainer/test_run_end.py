"""Callbacks keep their state across a restart, and a run that has ended trains no further."""

import os
import signal
from functools import partial

import pytest
from transformers import EarlyStoppingCallback, TrainerCallback

import onsave
from tests.support import ranks, tiny
from tests.support.resuming import Hook, as_release_b5d6982, assert_same, finish, only_checkpoint
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step >= self.step


class StopAfterSave(TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def getting_worse(output_dir, patiences=(3,), **arguments):
    """The first evaluation is the best, so a patience of 3 stops at step 4."""
    evaluation = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    arguments = {"max_steps": 20, "save_steps": 1, "load_best_model_at_end": True, **evaluation, **arguments}
    trainer = tiny.trainer(output_dir, callbacks=[EarlyStoppingCallback(each) for each in patiences], **arguments)
    trainer.compute_metrics = lambda _: {"score": -abs(trainer.state.global_step - 1)}
    return trainer


@pytest.mark.parametrize(
    "options", [{}, {"restore_callback_states_from_checkpoint": True}, {"eval_on_start": True}, {"patiences": (9, 3)}]
)
def test_early_stopping_keeps_its_count(options, tmp_path):
    assert finish(getting_worse(tmp_path / "a", **options))[1] == [1, 2, 3, 4]
    assert finish(getting_worse(only_checkpoint(tmp_path / "a", 2, tmp_path / "b"), **options))[1] == [3, 4]


def test_a_callback_with_a_state_can_be_added_at_a_restart(tmp_path):
    finish(getting_worse(tmp_path, patiences=(), max_steps=2))
    assert finish(getting_worse(tmp_path))[1] == [3, 4, 5]


ENDS = {
    "early stopping": getting_worse,
    "only the best is kept": partial(getting_worse, save_total_limit=1),
    "max_steps, and only the best is kept": partial(getting_worse, patiences=(), max_steps=3, save_total_limit=1),
    "between two saves": lambda out: tiny.trainer(out, callbacks=[StopAt(3)]),
    "after a save": lambda out: tiny.trainer(out, callbacks=[StopAfterSave()]),
    "epochs": partial(tiny.trainer, max_steps=-1, num_train_epochs=1.5, per_device_train_batch_size=48),
    "saves only the best": partial(getting_worse, save_strategy="best", load_best_model_at_end=False),
}


@pytest.mark.parametrize("name", ENDS)
def test_a_run_that_has_ended_trains_no_further(name, tmp_path, capsys):
    weights, steps = finish(ENDS[name](tmp_path))
    folders = sorted(tmp_path.glob("checkpoint-*"))
    for _ in range(2):
        again = finish(trainer := ENDS[name](tmp_path))
        assert (again[1], trainer.state.global_step) == ([], steps[-1])
        assert_same(again[0], weights)
        assert f"at step {steps[-1]}, so no step is trained" in capsys.readouterr().err
    assert sorted(tmp_path.glob("checkpoint-*")) == folders


def test_early_stopping_shows_in_a_checkpoint_of_an_older_release(tmp_path):
    finish(getting_worse(tmp_path))
    as_release_b5d6982(tmp_path / "checkpoint-4")
    assert finish(getting_worse(tmp_path))[1] == []
    assert finish(getting_worse(tmp_path, patiences=(4,)))[1] == [5]


@pytest.mark.parametrize(
    ("change", "steps"),
    [({"patiences": (5,)}, [5, 6]), ({"patiences": (), "max_steps": 6}, [5, 6]), ({"max_steps": 30}, [5])],
)
def test_it_trains_on_if_the_recipe_asks_for_more(change, steps, tmp_path):
    finish(getting_worse(tmp_path))
    assert finish(getting_worse(tmp_path, **change))[1] == steps


def test_only_the_callback_that_stopped_the_run_counts(tmp_path):
    finish(tiny.trainer(tmp_path, callbacks=[StopAt(1), StopAfterSave()]))
    assert finish(tiny.trainer(tmp_path, callbacks=[StopAt(1)]))[1] == []
    assert finish(tiny.trainer(tmp_path, callbacks=[StopAt(2)]))[1] == [2]
    named = str(tmp_path / "checkpoint-2")
    assert finish(tiny.trainer(tmp_path, callbacks=[StopAt(2)], resume_from_checkpoint=named))[1] == [3]


def test_a_script_that_always_names_its_newest_checkpoint_stays_stopped(tmp_path):
    finish(getting_worse(tmp_path))
    assert finish(getting_worse(tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-4")))[1] == []


def test_a_step_that_is_saved_again_without_auto_resume_loses_the_record_of_the_end(tmp_path):
    finish(tiny.trainer(tmp_path, callbacks=[StopAt(2)]))
    onsave.attach(again := tiny.trainer(tmp_path), ["save_on_preemption"])
    again.train()
    assert finish(tiny.trainer(only_checkpoint(tmp_path, 2, tmp_path / "b"), callbacks=[StopAt(2)]))[1] == [3]


def test_the_trainers_own_preemption_is_no_end(tmp_path):
    def train(preempted):
        def on_step_end(state, control):
            if state.global_step == preempted:
                manager = next(each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager"))
                os.kill(os.getpid(), signal.SIGTERM)
                wait_until(lambda: manager.jit_manager.is_checkpoint_requested)

        trainer = tiny.trainer(tmp_path, enable_jit_checkpoint=True, callbacks=[Hook(on_step_end=on_step_end)])
        onsave.attach(trainer, ["auto_resume"])
        return trainer.train().global_step

    assert ranks.run(train, 1)[0] < 4
    assert ranks.run(train, None) == [4]
