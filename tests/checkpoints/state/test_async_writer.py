"""The copy of the state that async_checkpoint writes."""

import pytest
import torch
from safetensors.torch import load_file

from onsave import CheckpointManager, OnsaveError
from onsave.checkpoints.state import async_writer, snapshot
from onsave.checkpoints.state.snapshot import BufferPool
from tests.support.resuming import assert_same, contents, late_copies, make_loop, run_loop, take_step, whole

ASYNC = ["async_checkpoint"]


def assert_saves_each_step(loop, folder, step=take_step):
    with late_copies(), CheckpointManager(folder, **loop, callbacks=ASYNC) as manager:
        expected = {}
        for number in range(4):
            expected[manager.save(number)] = whole(dict(loop["model"].state_dict()))
            step(loop)
    for path, weights in expected.items():
        assert_same(load_file(path / "model.safetensors"), {name: value.cpu() for name, value in weights.items()})


@pytest.mark.slow
def test_a_loop_with_batch_norm_saves_what_it_would_synchronously(tmp_path):
    with late_copies():
        run_loop(tmp_path / "ours", callbacks=ASYNC)
    run_loop(tmp_path / "sync")
    for name in ("checkpoint-2", "checkpoint-4", "checkpoint-6"):
        assert_same(contents(tmp_path / "ours" / name), contents(tmp_path / "sync" / name))


@pytest.mark.slow
def test_a_parameter_that_the_forward_pass_changes_is_copied_at_once(tmp_path):
    loop = make_loop()
    loop["model"].embedding.max_norm = 0.1
    assert_saves_each_step(loop, tmp_path)


def test_a_change_during_the_copy_fails_the_save(tmp_path):
    loop = make_loop()
    with late_copies() as release, CheckpointManager(tmp_path, **loop, callbacks=ASYNC) as manager:
        take_step(loop)
        manager.save(1)
        torch.nn.init.zeros_(loop["model"].head.weight)
        release()
        with pytest.raises(OnsaveError, match="changed outside an optimizer step"):
            manager.wait()
    assert manager.checkpoints() == []


@pytest.mark.slow
def test_without_memory_for_a_copy_it_warns_and_saves_synchronously(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(async_writer, "available_bytes", lambda shared: 100)
    loop = make_loop()
    with CheckpointManager(tmp_path / "one", **loop, callbacks=ASYNC) as manager:
        assert manager.save(0).is_dir()
    assert "saving checkpoint-0 synchronously" in capsys.readouterr().err
    assert_saves_each_step(loop, tmp_path / "all")


def test_buffers_are_reused():
    buffers, tensors = BufferPool(), [torch.ones(4), torch.zeros(4), torch.ones(2, dtype=torch.bfloat16)]
    assert buffers.missing_bytes(tensors) == 36
    first = [buffers.copy(tensor).data_ptr() for tensor in tensors]
    buffers.release()
    assert buffers.missing_bytes(tensors) == 0
    assert [buffers.copy(tensor).data_ptr() for tensor in tensors] == first
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    ("membership", "root", "limit", "usage"),
    [("0::/job/step", "", "max", "current"), ("4:memory:/job/step", "memory", "limit_in_bytes", "usage_in_bytes")],
)
def test_the_jobs_memory_limit_counts(membership, root, limit, usage, tmp_path, monkeypatch):
    (job := tmp_path / root / "job").mkdir(parents=True)
    (job / f"memory.{limit}").write_text("5000\n")
    (job / f"memory.{usage}").write_text("4000\n")
    (job / "memory.stat").write_text("anon 3000\ninactive_file 1000\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    monkeypatch.setattr(snapshot, "_CGROUPS", tmp_path)
    monkeypatch.setattr(snapshot, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (snapshot.available_bytes(shared=False), snapshot.available_bytes(shared=True)) == (1800, 900)


@pytest.mark.gpu
def test_state_on_a_gpu_is_copied_through_pinned_memory(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.BatchNorm1d(2048)).cuda()

    def step(loop):
        model(torch.randn(64, 2048, device="cuda")).square().mean().backward()
        loop["optimizer"].step()

    assert_saves_each_step({"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, tmp_path, step)
    assert BufferPool().copy(model[0].weight).is_pinned()
