"""One timed training run, for `saves.py`."""

import math
import statistics
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainerCallback

import onsave
from onsave.checkpoints.ranks import gather
from perf.measure import seconds
from tests.support import ranks, tiny

WARM_UP_STEPS = 2  # the optimizer's state and the buffers for its copy are allocated in these
MAX_STEPS = 1000  # the clock stops training long before
TOKENS = 64  # in a batch. The forward and backward pass then outlast a memory copy, as they do in real runs.


def train(folder: Path, scale: int, method: str, sharded: bool, saves: int) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    trainer = _trainer(folder, scale, sharded)
    clock = _Clock(trainer, saves)
    if method == "ours":
        onsave.attach(trainer, callbacks=["async_checkpoint"])
    elif method == "dcp":
        clock.is_writing = _save_with_dcp(trainer, folder)
    trainer.add_callback(clock)
    trainer.train()
    assert sharded == isinstance(next(trainer.model.parameters()), DTensor)

    def added_by_each_save(part: str) -> list[float]:
        usual = statistics.median(getattr(step, part) for step in clock.quiet)
        return [1000 * sum(getattr(step, part) - usual for step in steps) for steps in clock.after_saves]

    return {
        "blocked": added_by_each_save("idle"),
        "queued": added_by_each_save("queued"),
        "stolen": added_by_each_save("stolen"),
        "call": [1000 * call for call in clock.calls],
        "beside": [1000 * step.wall for steps in clock.after_saves for step in steps],
        "quiet": [1000 * step.wall for step in clock.quiet],
        "bytes": [3 * 4 * trainer.model.num_parameters()],
    }


def _trainer(folder: Path, scale: int, sharded: bool) -> Trainer:
    """The weights and their two moments take about 0.12 GB for each unit of `scale`."""
    if sharded:
        ranks.fsdp_on_cpu()
    width = 64 * math.ceil(4.6 * math.sqrt(scale))
    model = tiny.model(hidden_size=width, intermediate_size=3 * width, num_hidden_layers=10)
    options = {"save_steps": MAX_STEPS, "save_total_limit": 1, **(tiny.FSDP2 if sharded else {})}
    arguments = tiny.arguments(
        folder, max_steps=MAX_STEPS, per_device_train_batch_size=1, learning_rate=1e-5, **options
    )
    ids = torch.randint(3, len(tiny.WORDS), (TOKENS,))
    samples = [{"input_ids": ids, "labels": ids}] * MAX_STEPS * arguments.world_size
    return Trainer(model, arguments, train_dataset=samples, processing_class=tiny.tokenizer())


def _save_with_dcp(trainer: Trainer, folder: Path) -> Callable[[], bool]:
    """With the default options, and one save in flight. Returns a function that says whether it still writes."""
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
    return lambda: any(gather(any(not save.done() for save in in_flight)))


class _Step(NamedTuple):
    wall: float
    idle: float  # the part of it in which the training thread did not compute
    queued: float  # the part of that in which it waited for a free core
    stolen: float  # for how long a hypervisor stopped the core that the thread is on, in ticks of 10 ms


def _seconds_queued() -> float:
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def _seconds_stolen() -> list[float]:
    return [core.steal for core in psutil.cpu_times(percpu=True)]


class _Clock(TrainerCallback):
    """Counts the time in which the training thread is not computing a step.

    That is the wall time less the thread's own CPU time in forward, backward, clipping and the update. So it includes
    the save itself and every wait: for the copy, for the writer, for the GIL and for a core.

    It asks for a save after each step in which nothing was written. A step's time includes the save before it.
    """

    def __init__(self, trainer: Trainer, saves: int) -> None:
        self.quiet: list[_Step] = []
        self.after_saves: list[list[_Step]] = []  # for each save, the steps until it was done
        self.calls: list[float] = []
        self.is_writing = lambda: self._saved < len(self.after_saves)
        self._trainer, self._saves, self._saved, self._was_writing = trainer, saves, 0, False
        self._start_step()
        self._count(trainer, "training_step")
        self._count(trainer, "_clip_grad_norm")

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._count(kwargs["optimizer"], "step")
        self._count(kwargs["model"], "zero_grad")
        save = self._trainer._save_checkpoint
        self._trainer._save_checkpoint = lambda *args: self.calls.append(seconds(lambda: save(*args)))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._saved += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        wall = time.perf_counter() - self._began
        core = psutil.Process().cpu_num()
        stolen = _seconds_stolen()[core] - self._stolen[core]
        step = _Step(wall, wall - self._computing, _seconds_queued() - self._queued, stolen)
        if self._was_writing:
            self.after_saves[-1].append(step)
            self._was_writing = self.is_writing()
            control.should_training_stop = not self._was_writing and len(self.after_saves) == self._saves
        elif state.global_step > WARM_UP_STEPS:
            self.quiet.append(step)
            self.after_saves.append([])
            control.should_save = self._was_writing = True
        self._start_step()

    def _start_step(self) -> None:
        self._queued, self._stolen = _seconds_queued(), _seconds_stolen()
        self._began, self._computing = time.perf_counter(), 0.0

    def _count(self, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def counted(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            result = original(*args, **kwargs)
            self._computing += time.thread_time() - start
            return result

        setattr(owner, name, counted)
