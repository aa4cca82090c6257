"""Folders of checkpoints that were saved without onsave."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save

from onsave.base.files import files_in
from onsave.ledger.ledger import Ledger
from onsave.pipeline import external
from tests.support import ranks, runs
from tests.support.commands import queue, recipe  # noqa: F401
from tests.support.rig import value_in
from tests.support.runs import REPO, branch, probe
from tests.support.waiting import wait_until

# ruff: noqa: F811

CONFIG = b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float32"}'
STATE, WEIGHTS = "trainer_state.json", "model.safetensors"


def write(out, step, value=None, *, only=None, age=0, **state):
    """As the Trainer saves: in place, and with its state last."""
    state = {"global_step": step, "max_steps": 30, "epoch": step / 10, "log_history": [{"loss": 0.5}], **state}
    weights = save({"w": np.full(4, step if value is None else value, np.float32)})
    files = {"config.json": CONFIG, "tokenizer_config.json": b"{}", WEIGHTS: weights, STATE: json.dumps(state).encode()}
    (folder := out / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    for name in only or files:
        (folder / name).write_bytes(files[name])
        os.utime(folder / name, ns=(now := time.time_ns() - age * 10**9, now))
    return folder


def snapshot(out):
    paths = [path for folder in out.glob("checkpoint-*") for path in (folder, *folder.rglob("*"))]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def submitted(queue):
    """The step of each job, and the value in the weights that it was given."""
    models = [(int(job.env["ONSAVE_STEP"]), Path(job.env["ONSAVE_MODEL"])) for job in queue.submitted]
    return [(step, value_in((model / WEIGHTS).read_bytes())) for step, model in models]


@pytest.fixture
def bench(out, cli, queue, recipe):
    def run(*flags, top=None, **block):
        return cli("bench", out, "--config", recipe(probe(), top=top, scheduler="local", **block), *flags)

    return run


def test_an_old_run_gets_its_curve_and_no_checkpoint_changes(out, bench, queue, cli):
    for step in (10, 20, 30):
        write(out, step, num_input_tokens_seen=100 * step)
    before = snapshot(out)
    assert "steps 10, 20, 30" in bench("--dry-run")[2] and not (out / "_onsave").exists()

    status, _, message = bench(keep={"last": 1}, top={"callbacks": ["auto_resume"], "learning_rate": 1})
    assert status == 0 and "not applied" in message and "callbacks, keep." in message
    assert submitted(queue) == [(10, 10), (20, 20), (30, 30)]
    for job in queue.active():
        queue.end(job, m=1)
    assert cli("sync", out, "--wait")[0] == bench()[0] == 0 and len(queue.submitted) == 3
    saves = [entry.save for entry in Ledger(out).read().curve]
    assert [(s.tokens, s.epoch, s.loss, s.last) for s in saves] == [(1000 * n, n, 0.5, n == 3) for n in (1, 2, 3)]
    assert snapshot(out) == before


def test_a_later_bench_takes_new_checkpoints_but_keeps_the_destination(out, bench, queue, cli):
    write(out, 10)
    bench()
    assert json.loads(cli("status", out, "--json")[1])["training"] == "unknown"
    write(out, 20)
    status, _, message = bench(top={"hub_model_id": REPO})
    assert status == 2 and "hub_model_id differs" in message
    assert cli("bench", out)[0] == 0 and submitted(queue) == [(10, 10), (20, 20)]


def test_the_recipes_model_supplies_what_is_missing(out, bench, queue, tmp_path):
    base = write(tmp_path, 1)
    write(out, 10, only=[WEIGHTS, STATE])
    status, _, message = bench()
    assert status == 2 and "Add model_name_or_path" in message and not (out / "_onsave").exists()
    assert bench(top={"model_name_or_path": str(base)})[0] == 0 and submitted(queue) == [(10, 10)]
    assert {"config.json", "tokenizer_config.json"} < set(files_in(Path(queue.submitted[0].env["ONSAVE_MODEL"])))


def test_only_whole_checkpoints_are_taken_and_the_others_are_gaps(out, bench, queue, cli):
    (write(out, 5) / WEIGHTS).write_bytes(b"cut short")
    write(out, 10)
    write(out, 20, only=[WEIGHTS])
    status, _, message = bench()
    assert status == 1 and "checkpoint-20 is not taken" in message
    assert runs.states(out) == [(5, "skipped"), (10, "published")]
    cli("sync", out, "--retry-failed")
    assert submitted(queue) == [(10, 10)]

    intake = external.ExternalIntake(Ledger(out))
    intake.poll()
    shutil.rmtree(out / "checkpoint-20")
    write(out, 5)
    intake.poll()
    assert [(e.step, e.state) for e in Ledger(out).read().curve] == [(5, "pending"), (10, "published"), (20, "skipped")]
    assert "deleted before" in cli("report", out)[1]


def test_a_step_that_is_saved_again_is_taken_once_it_is_whole_and_ends_the_old_curve(out, bench, queue):
    for step in (10, 20, 30):
        write(out, step)
    bench()
    write(out, 20, 21, only=[WEIGHTS])
    assert "being saved again" in bench()[2] and len(queue.submitted) == 3
    write(out, 20, 21)
    bench()
    assert submitted(queue)[3:] == [(20, 21)]
    view = Ledger(out).read()
    assert [entry.step for entry in view.curve] == [10, 20] and not view.has_ended


def test_a_mix_of_old_and_new_shards_is_never_taken_but_a_copy_is(out, bench, queue, monkeypatch):
    monkeypatch.setattr(external, "_SETTLE_SECONDS", 0.01)
    write(out, 10, only=[STATE, "config.json", "tokenizer_config.json", WEIGHTS])
    mixed = write(out, 20, age=60)
    (mixed / WEIGHTS).rename(mixed / "model-1-of-2.safetensors")
    (mixed / "model-2-of-2.safetensors").write_bytes(save({"v": np.zeros(4, np.float32)}))
    shards = {"w": "model-1-of-2.safetensors", "v": "model-2-of-2.safetensors"}
    (mixed / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert "touch that file" in bench()[2] and submitted(queue) == [(10, 10)]
    os.utime(mixed / STATE, ns=(now := time.time_ns(), now))
    bench()
    assert list(runs.published(out)) == [10, 20]


def test_removing_the_optimizer_is_not_a_new_save(out, bench, queue):
    (write(out, 10) / "notes.txt").touch()
    bench()
    (out / "checkpoint-10" / "notes.txt").unlink()
    bench()
    assert runs.states(out) == [(10, "published")]


STOPPED = {"TrainerControl": {"args": {"should_training_stop": True}}}


@pytest.mark.parametrize(
    ("how", "ended"),
    [
        ({}, False),
        ({"age": 2 * external.QUIET_SECONDS}, True),
        ({"stateful_callbacks": STOPPED}, False),
        ({"stateful_callbacks": STOPPED | {"EarlyStoppingCallback": {}}}, True),
    ],
)
def test_the_end_of_a_run_that_stopped_early(out, bench, queue, how, ended):
    write(out, 7, **how)
    bench(publish_every=10)
    assert Ledger(out).read().has_ended == ended == bool(queue.submitted)


def test_a_watch_ends_when_no_checkpoint_comes(out, bench, queue):
    assert bench("--watch", "--timeout", 0)[0] == 1 and not out.exists()
    write(out, 10)
    bench()
    queue.end(queue.active()[0], m=1)
    assert bench("--watch", "--timeout", 0)[0] == 0 and Ledger(out).read().has_ended


def test_a_checkpoint_is_left_out_if_its_copy_would_fill_the_disk(out, bench, queue, cli, monkeypatch):
    write(out, 10)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
        assert "no room" in bench()[2] and not queue.submitted
    cli("sync", out, "--retry-failed")
    assert submitted(queue) == [(10, 10)]


def test_the_remedy_for_a_read_only_folder_works(out, bench, queue, cli, recipe, tmp_path, monkeypatch):
    write(out, 10)
    access = os.access  # the tests may run as root, who can write anywhere
    monkeypatch.setattr(
        os, "access", lambda path, mode: not (Path(path) == out and mode & os.W_OK) and access(path, mode)
    )
    status, _, message = bench()
    assert status == 2 and "cannot be written to" in message
    subprocess.run(message.splitlines()[-1], shell=True, cwd=tmp_path, check=True)
    assert cli("bench", tmp_path / "scores", "--config", recipe(probe(), scheduler="local"))[0] == 0
    assert submitted(queue) == [(10, 10)] and not (out / "_onsave").exists()


def test_a_folder_without_checkpoints_is_bad_input(out, bench):
    status, _, message = bench()
    assert status == 2 and "no checkpoint-N" in message and not out.exists()


@pytest.mark.slow
def test_it_uploads_only_to_the_recipes_repo(out, hub, command, recipe):
    write(out, 30)
    config = recipe(probe(), top={"hub_model_id": REPO}, scheduler="local")
    assert command("bench", out, "--config", config, "--wait")[0] == 0
    assert value_in(hub.read(REPO, branch(30))[WEIGHTS]) == 30
    assert command("bench", out, "--config", recipe(probe()))[0] == 2


@pytest.mark.slow
def test_a_stock_fsdp_run_gets_its_curve_while_it_trains(out, recipe, tmp_path):
    def save_base():
        from tests.support import tiny

        tiny.save_model(tmp_path / "base")

    def train():
        from tests.support import tiny

        for name in ["onsave", *(name for name in sys.modules if name.startswith("onsave."))]:
            sys.modules[name] = None  # as if it were not installed

        def wait_for_the_score(step):
            wait_until(lambda: list(out.glob(f"_onsave/steps/{step:09d}/*/jobs/*/outcome.json")), 600)

        arguments = {**tiny.FSDP2, "max_steps": 6, "save_total_limit": 1}
        runs.train(out, None, arguments, events={"on_save": wait_for_the_score})

    ranks.run(save_base)
    config = recipe(probe(), top={"model_name_or_path": str(tmp_path / "base")}, scheduler="local")
    with subprocess.Popen([sys.executable, "-m", "onsave", "bench", out, "--config", config, "--watch"]) as watcher:
        try:
            ranks.run(train, world=2)
            assert watcher.wait(600) == 0
        finally:
            watcher.kill()
    assert [entry.score("probe/step") for entry in Ledger(out).read().entries] == [2, 4, 6]
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-6"]
    assert (out / "checkpoint-6" / "pytorch_model_fsdp_0").is_dir()
    ranks.run(runs.assert_right_revisions, out, [2, 4, 6])
