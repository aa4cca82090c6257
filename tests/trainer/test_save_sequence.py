"""The steps of a save come in one order, whatever the order of `callbacks`."""

import os

import pytest
import torch
from transformers import Trainer

import onsave
from onsave.state.async_writer import AsyncWriter
from onsave.trainer import save_sequence
from onsave.trainer.save_every import SaveClock
from tests.support import ranks, runs, tiny
from tests.support.resuming import Hook, assert_same_folders

pytestmark = pytest.mark.slow

SYNCHRONOUS = ["prepare the folder", "Trainer's save, retried on a full disk", "restart the clock", "on_save"]
ASYNCHRONOUS = ["Trainer's save, retried on a full disk", "start the writer", "restart the clock", "on_save"]


def steps_of_two_saves(folder, callbacks):
    steps, torch_save = [], torch.save

    def note(step):
        steps.append(step if torch.save is torch_save else f"{step}, retried on a full disk")

    def watch(owner, name, step):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: (note(step), original(*args, **kwargs))[1])

    watch(save_sequence, "prepare_rewrite", "prepare the folder")
    watch(Trainer, "_save_checkpoint", "Trainer's save")
    watch(AsyncWriter, "start", "start the writer")
    watch(SaveClock, "restart", "restart the clock")
    folder.mkdir()
    os.chdir(folder)  # so that both runs store the same output_dir
    hook = Hook(on_save=lambda state, control: note("on_save"))
    trainer = tiny.trainer("run", callbacks=[hook], max_steps=2, save_steps=1)
    onsave.attach(trainer, callbacks, save_every="30:00")
    trainer.train()
    return steps


@pytest.mark.parametrize(("more", "each_save"), [([], SYNCHRONOUS), (["async_checkpoint"], ASYNCHRONOUS)])
def test_the_order_of_the_callbacks_does_not_change_a_save(tmp_path, more, each_save):
    callbacks = ["push_to_hub_revision", "auto_resume", "save_on_preemption", *more]
    for name, order in [("forward", callbacks), ("backward", callbacks[::-1])]:
        [steps] = ranks.run(steps_of_two_saves, tmp_path / name, order)
        assert steps == ["restart the clock", *each_save, *each_save]
        assert runs.states(tmp_path / name / "run") == [(1, "published"), (2, "published")]
    assert_same_folders(tmp_path / "forward/run", tmp_path / "backward/run")
