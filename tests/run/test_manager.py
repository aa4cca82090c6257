"""CheckpointManager in loops without a Trainer."""

import json
import os
import pickle
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onsave
from onsave import CheckpointManager, OnsaveError
from onsave.base.errors import BadInput
from onsave.base.files import files_in
from tests.support import ranks, tiny
from tests.support.resuming import assert_same, killed, make_loop, run_loop, take_step, train, whole

slow = pytest.mark.slow


@pytest.fixture
def manager(tmp_path):
    return CheckpointManager(tmp_path, **make_loop())


def test_it_lists_and_finds_checkpoints(manager, tmp_path):
    assert (manager.load(), manager.latest(), manager.checkpoints()) == (None, None, [])
    for step in (2, 9, 10):
        manager.save(step, metadata={"loss": 1 / step})
    (tmp_path / "checkpoint-11").mkdir()
    assert [(each.step, each.metadata["loss"]) for each in manager.checkpoints()] == [(2, 0.5), (9, 1 / 9), (10, 0.1)]
    assert manager.containing(tmp_path / "checkpoint-2/optimizer.pt").step == 2
    assert manager.containing(tmp_path / "checkpoint-20") is manager.containing(tmp_path) is None
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "10"
    assert manager.latest().path == manager.load().path == tmp_path / "checkpoint-10"
    assert manager.load(tmp_path / "checkpoint-2").step == 2


def test_after_a_rollback_the_newest_is_not_the_highest_step(manager, tmp_path, tmp_path_factory, capsys):
    for step in (2, 4, 6):
        manager.save(step)
    manager.load(tmp_path / "checkpoint-2")
    manager.save(3)
    copied, leases = tmp_path_factory.mktemp("copy") / "run", shutil.ignore_patterns("*.lease")
    shutil.copytree(tmp_path, copied, ignore=leases, copy_function=shutil.copy)
    again = CheckpointManager(copied, **make_loop())
    assert again.latest().step == again.load().step == 3
    assert "a rollback left behind (4, 6)" in capsys.readouterr().err
    again.save(4)
    assert again.load().step == 4

    again.load(copied / "checkpoint-6")
    again.save(8)
    assert again.load().step == 8


def test_a_baseline_saved_at_a_restart_is_no_rollback(manager):
    manager.save(4)
    manager.save(0)
    assert manager.load().step == 4


def test_extra_state_comes_back(manager):
    extra = {"seen": {1, 2}, "order": np.arange(3), "best": np.float32(0.5), "average": torch.ones(2), "name": "é"}
    manager.save(np.int64(1), extra=extra)
    assert_same(manager.load().extra, extra)


def test_a_save_before_the_first_step_leaves_the_optimizer_unused(tmp_path):
    loop = make_loop()
    CheckpointManager(tmp_path, **loop).save(0)
    assert CheckpointManager(tmp_path, **loop).load().step == 0
    assert not loop["optimizer"].state


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"step": -1}, "whole number"),
        ({"step": 1.5}, "whole number"),
        ({"step": 1, "metadata": {"loss": torch.ones(())}}, "JSON"),
        ({"step": 1, "extra": {"loader": slice(3)}}, "extra could not be loaded safely"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(arguments, complaint, manager, tmp_path):
    with pytest.raises(OnsaveError, match=complaint):
        manager.save(**arguments)
    assert not [*tmp_path.glob("checkpoint-*"), *tmp_path.glob("_saving")]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"callbacks": ["async_checkpiont"]}, 'Did you mean "async_checkpoint"'),
        ({"callbacks": "auto_resume"}, r"manager\.load\(\)"),
        ({"hub_model": "a/b"}, 'Did you mean "hub_model_id"'),
    ],
)
def test_wrong_keys_are_refused(keys, complaint, tmp_path):
    with pytest.raises(BadInput, match=complaint):
        CheckpointManager(tmp_path, **keys)


def test_a_folder_that_cannot_be_written_is_found_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="cannot write to"), CheckpointManager(tmp_path / "file/run", **make_loop()):
        pass


def test_a_checkpoint_without_an_optimizer_restores_only_a_model(tmp_path):
    loop = make_loop()
    CheckpointManager(tmp_path, model=loop["model"]).save(1)
    assert CheckpointManager(tmp_path, model=loop["model"]).load().step == 1
    with pytest.raises(BadInput, match="no optimizer state"):
        CheckpointManager(tmp_path, **loop).load()


def test_the_manager_of_a_trainer_only_lists(manager, tmp_path):
    manager.save(3)
    of_trainer = pickle.loads(pickle.dumps(onsave.attach(tiny.trainer(tmp_path))))
    assert of_trainer.latest().step == 3
    with pytest.raises(BadInput, match="the Trainer saves"):
        of_trainer.save(4)


@slow
def test_it_keeps_the_last_few(tmp_path):
    run_loop(tmp_path, keep={"last": 2})
    assert [each.step for each in CheckpointManager(tmp_path).checkpoints()] == [4, 6]


@slow
@pytest.mark.parametrize(
    ("kind", "mode", "callbacks"),
    [
        ("net", "plain", []),
        ("moe", "plain", ["async_checkpoint"]),
        ("lora", "plain", []),
        ("net", "ddp", ["async_checkpoint"]),
        ("net", "fsdp2", ["async_checkpoint"]),
        ("lora", "fsdp2", []),
        ("dense", "fsdp1", []),
    ],
)
def test_a_killed_loop_ends_as_an_unbroken_one(kind, mode, callbacks, tmp_path):
    world = None if mode == "plain" else 2
    killed(run_loop, tmp_path / "run", kind, mode, kill_at=5, callbacks=callbacks, world=world)
    resumed = ranks.run(run_loop, tmp_path / "run", kind, mode, callbacks=callbacks, world=world)
    unbroken = ranks.run(run_loop, tmp_path / "unbroken", kind, mode, world=world)
    assert [(each["start"], each["extra"]) for each in resumed] == [(4, {"rank": rank}) for rank in range(world or 1)]
    assert_same([each["last"] for each in resumed], [each["last"] for each in unbroken])


@slow
@pytest.mark.parametrize("harm", ["missing", "short"])
def test_any_one_file_may_be_missing_or_short(harm, tmp_path):
    expected = run_loop(tmp_path / "unbroken")["last"]
    for name in files_in(tmp_path / "unbroken/checkpoint-6"):
        path = shutil.copytree(tmp_path / "unbroken", tmp_path / name) / "checkpoint-6" / name
        path.unlink() if harm == "missing" else os.truncate(path, path.stat().st_size // 2)
        assert_same(run_loop(tmp_path / name)["last"], expected)


@slow
def test_two_ranks_resume_on_one_and_on_three(tmp_path):
    saved = ranks.run(run_loop, tmp_path, "tied", "fsdp2", steps=2, world=2)[0]["last"]
    assert_same(run_loop(tmp_path, "tied", steps=2)["first"], saved)
    for resumed in ranks.run(run_loop, tmp_path, "tied", "fsdp2", steps=3, world=3):
        assert resumed["extra"] == {"rank": 0}
        assert_same(resumed["first"], saved)


@slow
@pytest.mark.parametrize("mode", ["plain", "fsdp2"])
def test_a_checkpoint_exports_as_a_model(mode, cli, tmp_path):
    trained = ranks.run(run_loop, tmp_path / "run", "moe", mode, steps=2, world=None if mode == "plain" else 2)[0]
    assert cli("export", tmp_path / "run/checkpoint-2", tmp_path / "model")[0] == 0
    assert_same(list(AutoModelForCausalLM.from_pretrained(tmp_path / "model").parameters()), trained["last"]["weights"])
    assert len(AutoTokenizer.from_pretrained(tmp_path / "model")) == len(tiny.WORDS)


@slow
def test_it_loads_the_weights_that_a_trainer_saved(tmp_path):
    trained, model = train(tmp_path, "moe", max_steps=2), tiny.model("moe")
    assert CheckpointManager(tmp_path, model=model).load().step == 2
    assert_same(list(model.parameters()), trained["last"]["weights"])


def fail_on_rank_1(output_dir, callbacks):
    loop = make_loop("dense", "fsdp2")
    manager = CheckpointManager(output_dir, **loop, callbacks=callbacks)
    take_step(loop)
    manager.save(1)
    manager.wait()
    if torch.distributed.get_rank() == 1:  # room for the small files, but not for a shard
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))
    with pytest.raises(OnsaveError, match="checkpoint-2 could not be saved"):
        manager.save(2)
        manager.wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    manager.save(3)
    manager.wait()


@slow
@pytest.mark.parametrize("callbacks", [[], ["async_checkpoint"]])
def test_a_failed_write_is_raised_on_all_ranks_and_leaves_nothing(callbacks, tmp_path):
    ranks.run(fail_on_rank_1, tmp_path, callbacks, world=2)
    assert sorted(path.name for path in tmp_path.glob("*") if path.is_dir() and path.name != "_onsave") == [
        "checkpoint-1",
        "checkpoint-3",
    ]


def publish(output_dir, mode):
    loop = make_loop("dense", mode)
    keys = {"hub_model_revision": "v1", "callbacks": ["async_checkpoint"], "keep": {"last": 1}}
    weights = {}
    with CheckpointManager(output_dir, **loop, processing_class=tiny.tokenizer(), **keys) as manager:
        for step in (1, 2):
            take_step(loop)
            manager.save(step)
            weights[step] = whole(list(loop["model"].parameters()))
    manager.wait()
    return weights


@slow
@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_given_a_publishing_key_it_publishes(mode, cli, tmp_path):
    weights = ranks.run(publish, tmp_path, mode, world=2)[0]
    published = json.loads(cli("status", tmp_path, "--json")[1])["checkpoints"]
    assert [each["revision"] for each in published] == ["v1-step-000000001", "v1-step-000000002"]
    for each in published:
        assert_same(list(AutoModelForCausalLM.from_pretrained(each["path"]).parameters()), weights[each["step"]])
