"""Asynchronous saves and a resume under NCCL. The same tests run under gloo, so that they stay in working order."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist

from tests.support import ranks
from tests.support.resuming import assert_same, assert_same_folders, only_checkpoint, train_in

pytestmark = pytest.mark.slow


def train_on(device, folder, mode, callbacks):
    """Returns the last state, and the GPUs on which this rank has a context."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    options = {"use_cpu": device == "cpu", "dataloader_pin_memory": False}
    state = train_in(folder, "dense", mode, callbacks=callbacks, **options)
    assert ("gloo" if device == "cpu" else "nccl") in dist.get_backend()  # accelerate may add gloo for a full state
    return state, {index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)}


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        *(pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in ("plain", "fsdp2", "fsdp2-full")),
        ("cpu", "fsdp2-full"),
    ],
)
def test_asynchronous_saves_equal_synchronous_ones_and_resume(device, mode, tmp_path, monkeypatch):
    """With one GPU there is one rank, and a context on another GPU cannot show."""
    world = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    if device == "cuda":  # a library may start CUDA as it is imported, and then a forked process cannot use it
        monkeypatch.setattr(ranks, "_context", multiprocessing.get_context("spawn"))

    def run(name, *callbacks):
        env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        return ranks.run(train_on, device, tmp_path / name, mode, ("auto_resume", *callbacks), world=world, env=env)

    synchronous, ours = run("synchronous"), run("ours", "async_checkpoint")
    assert_same_folders(tmp_path / "ours/run", tmp_path / "synchronous/run")
    only_checkpoint(tmp_path / "ours/run", 2, tmp_path / "resumed/run")
    resumed = run("resumed", "async_checkpoint")
    for rank, (expected, _) in enumerate(synchronous):
        for state, contexts in (ours[rank], resumed[rank]):
            assert_same(state, expected)
            assert contexts == ({rank} if device == "cuda" else set())
