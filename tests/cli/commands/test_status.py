import json
import subprocess
import sys

import pytest

from tests.support.runs import branch, probe


def test_the_json_has_the_promised_keys(rig, cli):
    run = rig(benchmarks=[probe()])
    run.save(1)
    run.score({1: 0.85})
    run.save(2)
    shown = json.loads(cli("status", run.out, "--json")[1])
    done, pending = shown["checkpoints"]
    assert (shown["format"], shown["run_id"]) == (1, "a" * 32)
    assert done.items() >= {"step": 1, "state": "published", "repo": None, "revision": branch(1), "error": None}.items()
    assert done["path"] == str(run.ledger.revisions / branch(1)) and len(done["commit"]) == 40
    assert done["benchmarks"]["probe"].items() >= {"state": "done", "job_id": "1", "scores": {"m": 0.85}}.items()
    assert (pending["state"], pending["commit"], pending["benchmarks"]["probe"]["state"]) == (
        "pending",
        None,
        "pending",
    )


@pytest.mark.parametrize("name", ["status", "sync", "verify", "prune", "report", "bench", "cancel", "logs"])
def test_a_folder_without_a_run_is_bad_input(tmp_path, cli, name):
    status, _, message = cli(name, tmp_path)
    assert status == 2 and "has no onsave records" in message
    assert not list(tmp_path.iterdir())


def test_a_wrong_folder_near_a_run_names_that_run(rig, cli):
    (run := rig()).save(1)
    for folder in (run.out.parent, run.out / "checkpoint-1"):
        assert f"such as {run.out}." in cli("status", folder)[2]
    assert f"there is no folder {run.out}x." in cli("status", f"{run.out}x")[2]


def test_status_imports_nothing_heavy(rig):
    (run := rig(benchmarks=[probe()])).save(1)
    argv = [sys.executable, "-X", "importtime", "-m", "onsave", "status", run.out]
    imported = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(argv, capture_output=True, text=True).stderr.splitlines()
    }
    assert "onsave.report.status" in imported
    assert not imported & {"torch", "transformers", "onsave.settings", "huggingface_hub", "numpy"}


@pytest.mark.slow
def test_watch_follows_a_run_to_its_end(rig):
    (run := rig()).save(1, last=True)
    argv = [sys.executable, "-m", "onsave", "status", run.out, "--watch", "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as watching:
        assert json.loads(watching.stdout.readline())["checkpoints"][0]["state"] == "pending"
        run.upload()
        assert json.loads(watching.stdout.readline())["checkpoints"][0]["state"] == "published"
    assert watching.returncode == 0


def test_it_says_whether_training_and_the_worker_are_alive(rig, cli):
    def alive():
        shown = json.loads(cli("status", run.out, "--json")[1])
        return shown["training"], shown["worker"]

    (run := rig()).save(1)
    code = f"from onsave.ledger.lease import *; (lease := Lease(Path({str(run.ledger.training_lease)!r}))).acquire()"
    argv = [sys.executable, "-c", f"{code}; print(flush=True); input()"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as training:
        training.stdout.readline()
        assert alive() == ("running", "stopped")
        assert "Training is running. No worker is running." in cli("status", run.out)[1]
        training.kill()
    run.ledger.show_activity()
    assert alive() == ("stopped", "running")
    run.save(2, last=True)
    assert alive() == ("ended", "running")


def test_help_shows_switches_without_a_value_and_the_flags_of_a_recipe(cli):
    shown = cli("bench", "--help")[1]
    assert "--wait  " in shown and "bool" not in shown.lower()
    for name in ("check", "train"):
        assert "--config RECIPE  " in (shown := cli(name, "--help")[1]) and "--onsave.slurm.partition" in shown
