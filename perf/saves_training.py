"""One timed training run, for `saves.py`."""

import math
import time
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainerCallback

import onsave
from tests.support import ranks, tiny

SAVES_AFTER = (3, 6)  # step 3 itself gives the time of a step without a save
STEPS = 9  # so that each save is followed by the same number of steps
TOKENS = 128  # in a batch. The forward and backward pass then outlast a memory copy, as they do in real runs.


def train(folder: Path, scale: int, method: str, sharded: bool) -> dict[str, float]:
    torch.set_num_threads(1)
    trainer = _trainer(folder, scale, sharded)
    if method == "ours":
        onsave.attach(trainer, callbacks=["async_checkpoint"])
    elif method == "dcp":
        _save_with_dcp(trainer, folder)
    trainer.add_callback(clock := _Clock(trainer))
    trainer.train()
    assert sharded == isinstance(next(trainer.model.parameters()), DTensor)
    first = SAVES_AFTER[0]
    usual = clock.idle[first] - clock.idle[first - 1]
    lost = clock.idle_so_far() - clock.idle[first] - usual * (STEPS - first)
    return {
        "lost": 1000 * lost / len(SAVES_AFTER),
        "whole": time.perf_counter() - clock.ended[first],
        "bytes": 3 * 4 * trainer.model.num_parameters(),
    }


def _trainer(folder: Path, scale: int, sharded: bool) -> Trainer:
    """The weights and their two moments take about 0.12 GB for each unit of `scale`."""
    if sharded:
        ranks.fsdp_on_cpu()
    width = 64 * math.ceil(4.6 * math.sqrt(scale))
    model = tiny.model(hidden_size=width, intermediate_size=3 * width, num_hidden_layers=10)
    options = {"save_strategy": "steps", "save_total_limit": 1, **(tiny.FSDP2 if sharded else {})}
    arguments = tiny.arguments(folder, max_steps=STEPS, per_device_train_batch_size=1, learning_rate=1e-5, **options)
    ids = torch.randint(3, len(tiny.WORDS), (TOKENS,))
    samples = [{"input_ids": ids, "labels": ids}] * (STEPS + 1) * arguments.world_size
    return Trainer(model, arguments, train_dataset=samples, processing_class=tiny.tokenizer())


def _save_with_dcp(trainer: Trainer, folder: Path) -> None:
    """With the default options, and one save in flight."""
    group, in_flight = dist.new_group(backend="gloo"), []

    def wait() -> None:
        while in_flight:
            in_flight.pop().result()

    def save(*_: Any) -> None:
        wait()
        state = dict(
            zip(("model", "optimizer"), get_state_dict(trainer.model, trainer.optimizer.optimizer), strict=True)
        )
        path = folder / f"dcp-{trainer.state.global_step}"
        in_flight.append(dcp.async_save(state, checkpoint_id=path, process_group=group))

    trainer._save_checkpoint = save
    trainer._finish_current_push = wait  # the last thing that `train()` does


class _Clock(TrainerCallback):
    """Counts the time in which the training thread is not computing a step.

    That is the wall time less the thread's own CPU time in forward, backward, clipping and the update. So it includes
    the save itself and every wait: for the copy, for the writer, and for the GIL.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.ended: dict[int, float] = {}
        self.idle: dict[int, float] = {}
        self._computing = 0.0
        self._count(trainer, "training_step")
        self._count(trainer, "_clip_grad_norm")

    def idle_so_far(self) -> float:
        return time.perf_counter() - self._computing

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._count(kwargs["optimizer"], "step")
        self._count(kwargs["model"], "zero_grad")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.ended[state.global_step], self.idle[state.global_step] = time.perf_counter(), self.idle_so_far()
        control.should_save = state.global_step in SAVES_AFTER

    def _count(self, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def counted(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            result = original(*args, **kwargs)
            self._computing += time.thread_time() - start
            return result

        setattr(owner, name, counted)
