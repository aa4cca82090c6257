import json
import shutil
from pathlib import Path

import pytest

from onsave.ledger.ledger import Ledger
from onsave.stores.manifest import Digest, read_manifest
from tests.support import runs
from tests.support.commands import queue, recipe  # noqa: F401
from tests.support.rig import Rig, value_in
from tests.support.runs import REPO, branch, probe

# ruff: noqa: F811


@pytest.mark.slow
def test_backfill_submits_what_is_missing_or_changed_and_nothing_twice(rig, slurm, command, recipe):
    run = rig(scheduler="slurm")
    for step in (1, 2, 3):
        run.save(step, last=step == 3)
    run.upload()
    config = recipe(probe(every=2))

    before = sorted(run.out.rglob("*"))
    status, output = command("bench", run.out, "--config", config, "--dry-run")
    assert status == 0 and output.count("#SBATCH --job-name") == 2
    assert sorted(run.out.rglob("*")) == before and not slurm.jobs()

    assert command("bench", run.out, "--config", config)[0] == 0
    assert command("bench", run.out, "--config", config, "--wait")[0] == 0
    assert [entry.score("probe/step") for entry in run.ledger.read().saves] == [None, 2, 3]
    command("bench", run.out, "--config", recipe(probe(every=2, resources={"cpus": 2})))
    assert len(slurm.jobs()) == 2

    command("bench", run.out, "--config", recipe(probe(before="import os; os.environ['ONSAVE_STEP'] += '0'")), "--wait")
    assert [entry.score("probe/step") for entry in run.ledger.read().saves] == [10, 20, 30]
    assert len(slurm.jobs()) == 5


@pytest.mark.slow
def test_any_hub_model_is_scored_by_its_commit(out, hub, command, recipe, tmp_path):
    other = Rig(tmp_path / "other", hub_model_id=REPO)
    other.save(7)
    other.upload()
    arguments = ("bench", out, "--config", recipe(probe(), scheduler="local"), "--model", REPO, "--wait")
    assert command(*arguments, "--revision", branch(7))[0] == 0
    assert "0 new jobs" in command(*arguments, "--revision", branch(7))[1]
    (found,) = runs.status(out)
    assert found["step"] == 7
    assert runs.told(found["benchmarks"]["probe"])["ONSAVE_REVISION"] == other.entry(7).commit

    status, output = command(*arguments, "--revision", "nope")
    assert status == 2 and "no revision nope" in output
    status, output = command(*arguments, "--step", 7)
    assert status == 2 and "is taken" in output


@pytest.mark.slow
def test_ten_step_branches_get_their_curve_from_one_command(out, hub, command, recipe):
    steps = [0, 1, 2, 4, 8, 16, 32, 64, 1000, 2000]
    names = {f"step{step}": step for step in steps} | {"main": 0, "stepless": 0, "final-step3": 3, "other-step-5K": 5}
    commits = {name: hub.write(REPO, name, {"config.json": json.dumps({"name": name}).encode()}) for name in names}
    arguments = ("bench", out, "--config", recipe(probe(), scheduler="local"), "--model", REPO)
    status, output = command(*arguments, "--revision", "step*", "--wait")
    assert status == 0 and "no step: stepless" in output
    told = {found["step"]: runs.told(found["benchmarks"]["probe"])["ONSAVE_REVISION"] for found in runs.status(out)}
    assert told == {step: commits[f"step{step}"] for step in steps}

    output = command(*arguments, "--revision", "final-step3", "--revision", "other-step-5K", "--dry-run")[1]
    assert "probe at step 3" in output and "probe at step 5000" in output
    status, output = command(*arguments, "--revision", "nope*")
    assert status == 2 and "no branch" in output


def test_a_local_model_is_scored_as_it_was_and_displaces_no_step(rig, cli, queue, tmp_path):
    run = rig(benchmarks=[probe()])
    run.queue = queue
    run.save(1)
    run.score({1: 0.5})
    soup = Path(shutil.move(run.write(7), tmp_path / "soup"))
    digest = Digest.of_file(soup / "model.safetensors")
    run.write(2)
    for step in (1, 2):
        status, _, message = cli("bench", run.out, "--model", soup, "--step", step)
        assert status == 2 and "is taken" in message
    shutil.rmtree(run.out / "checkpoint-2")

    assert cli("bench", run.out, "--model", soup, "--step", 9)[0] == 0
    assert "0 new jobs" in cli("bench", run.out, "--model", soup)[2]
    (soup / "model.safetensors").write_bytes((run.out / "checkpoint-1" / "model.safetensors").read_bytes())
    given = Path(queue.active()[0].env["ONSAVE_MODEL"])
    assert value_in((given / "model.safetensors").read_bytes()) == 7
    assert read_manifest(given).files["model.safetensors"] == digest
    assert cli("bench", run.out, "--model", soup, "--step", 9)[0] == 2  # it is another model now

    run.score({9: 0.7})
    assert [(entry.step, entry.score("probe/m")) for entry in run.ledger.read().curve] == [(1, 0.5), (9, 0.7)]
    assert not run.ledger.read().has_ended


def test_a_local_model_in_a_folder_of_its_own(rig, cli, queue, recipe, tmp_path):
    soup, config = rig().write(7), recipe(probe(), top={"hub_model_id": REPO}, scheduler="local")
    arguments = ("bench", tmp_path / "scores", "--config", config, "--model")
    for wrong in [(tmp_path / "nope",), (tmp_path,), (soup, "--revision", "main")]:
        assert cli(*arguments, *wrong)[0] == 2 and not (tmp_path / "scores").exists()
    assert cli(*arguments, soup)[0] == 0
    assert [entry.step for entry in Ledger(tmp_path / "scores").read().curve] == [0] and len(queue.submitted) == 1
