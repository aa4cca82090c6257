"""One real training run with all four trackers. Step 4's score comes during training, and step 2's after it.

By then MLflow's store is unavailable, so its late scores are left to `onsave sync`.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from onsave.ledger.ledger import Ledger
from onsave.trackers.delivery import deliver
from onsave.trackers.tracker import Scores
from tests.support import ranks, trackers

pytestmark = pytest.mark.slow

KEY = "benchmarks/dates/exact_match"
CURVE = [(2, 0.25), (4, 0.5), (6, 0.75)]
STEPS = [1, 2, 3, 4, 5, 6]
API_KEY = "0123456789" * 4
BENCHMARK = """
import json, os, time
step = int(os.environ["ONSAVE_STEP"])
while step != 4 and not os.path.exists("training-is-over"):
    time.sleep(0.05)
with open(os.environ["ONSAVE_RESULT"], "w") as result:
    json.dump({"exact_match": step / 8, "pass@1:<b>": 1}, result)
"""


def train(output_dir):
    """Returns the status of the MLflow run after step 4's score has reached every tracker, and after training."""
    import wandb
    from transformers import TrainerCallback

    import onsave
    from tests.support import tiny

    ledger, statuses = Ledger(output_dir), []

    class AwaitFirstScore(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 4:
                deadline = time.monotonic() + 400
                while ledger.read_delivered().keys() != set(trackers.ALL):
                    assert time.monotonic() < deadline, ledger.worker_log.read_text()
                    time.sleep(0.1)
                statuses.append(trackers.mlflow_status(ledger.read_run().trackers["mlflow"]))

    logging = {"report_to": trackers.ALL, "logging_strategy": "steps", "logging_steps": 1}
    trainer = tiny.trainer(output_dir, callbacks=[AwaitFirstScore()], max_steps=STEPS[-1], **logging)
    benchmark = {"name": "dates", "command": [sys.executable, "-c", BENCHMARK]}
    keys = {"benchmarks": [benchmark], "scheduler": "local", "local": {"max_jobs": 3}}
    onsave.attach(trainer, callbacks=["push_to_hub_revision"], **keys)
    try:
        trainer.train()
        wandb.finish()
        statuses.append(trackers.mlflow_status(ledger.read_run().trackers["mlflow"]))
        Path("mlflow.db").rename("unmounted.db")
    finally:
        Path("training-is-over").touch()
    return statuses


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with trackers")
    ledger = Ledger(folder / "out")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in trackers.offline(folder).items():
            patch.setenv(name, value)
        patch.chdir(folder)
        training = {"WANDB_API_KEY": API_KEY, "WANDB_RUN_ID": "abc123", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
        trainer = ranks.Ranks(train, ledger.output_dir, env=training)
        ((live_status, final_status),) = trainer.results()
        (folder / "unmounted.db").rename(folder / "mlflow.db")
        where = ledger.read_run().trackers
        assert trackers.mlflow_curve(where["mlflow"], KEY) == [(4, 0.5)]
        assert trackers.trackio_curve(where["trackio"], KEY) == CURVE

        # In another shell, only the record says where the runs are.
        patch.chdir(elsewhere := tmp_path_factory.mktemp("elsewhere"))
        for name in ("MLFLOW_TRACKING_URI", "TRACKIO_DIR", "WANDB_DIR"):
            patch.delenv(name)
        sync = [sys.executable, "-m", "onsave", "sync", ledger.output_dir, "--wait"]
        synced = subprocess.run(sync, env=os.environ | {"WANDB_API_KEY": API_KEY}, capture_output=True, text=True)
        assert synced.returncode == 0, synced.stdout + synced.stderr
        yield SimpleNamespace(
            **where,
            ledger=ledger,
            live_status=live_status,
            final_status=final_status,
            folders=(folder, elsewhere),
            output={"training": trainer.output, "sync": synced.stdout + synced.stderr},
        )


def test_tensorboard_has_the_curve_in_order_and_all_of_training(run):
    folder = Path(run.tensorboard["folder"])
    assert trackers.tensorboard_curves(folder / "benchmarks")[KEY] == CURVE
    assert [step for step, _ in trackers.tensorboard_curves(folder)["train/loss"]] == STEPS
    assert len(list(folder.glob("*tfevents*"))) == 1


def test_mlflow_has_the_curve_in_the_training_run(run):
    assert trackers.mlflow_curve(run.mlflow, KEY) == CURVE
    assert trackers.mlflow_curve(run.mlflow, "benchmarks/dates/pass_1:_b_") == [(2, 1), (4, 1), (6, 1)]
    assert [step for step, _ in trackers.mlflow_curve(run.mlflow, "loss")] == STEPS


def test_the_mlflow_run_keeps_its_status(run):
    assert run.live_status == ("RUNNING", None)
    assert run.final_status[0] == "FINISHED"
    assert trackers.mlflow_status(run.mlflow) == run.final_status


def test_trackio_has_the_curve_in_the_training_run_with_no_repeats(run):
    deliver("trackio", run.trackio, [Scores(2, "dates", {"exact_match": 0.25, "pass@1:<b>": 1.0})])
    assert trackers.trackio_curve(run.trackio, KEY) == CURVE
    assert len(trackers.trackio_curve(run.trackio, "train/loss")) == len(STEPS)


def test_wandb_has_the_curve_in_one_companion_run_on_its_own_axis(run):
    training, companion = sorted(Path(run.wandb["offline_folder"]).parent.glob("offline-run-*"))
    assert sorted(trackers.wandb_curve(companion, KEY)) == CURVE
    axes = {metric.glob_name: metric.step_metric for metric in trackers.wandb_records(companion, "metric")}
    assert axes["benchmarks/*"] == "benchmarks/step"
    ours, theirs = (trackers.wandb_records(folder, "run")[0] for folder in (companion, training))
    assert (ours.run_id, ours.project) == ("abc123-benchmarks", theirs.project)


def test_the_wandb_training_run_is_untouched(run):
    training = Path(run.wandb["offline_folder"])
    assert [step for step, _ in trackers.wandb_curve(training, "train/loss", "train/global_step")] == STEPS
    assert (training.parent / "latest-run").resolve() == training


def test_the_report_shows_the_same_curve(run, cli):
    status, out, _ = cli("report", run.ledger.output_dir)
    assert status == 0
    assert [line.split()[-3:-1] for line in out.splitlines()[3:6]] == [[str(s), f"{v:.4f}"] for s, v in CURVE]
    assert "Best: step 6" in out


def test_no_secret_is_in_any_file(run):
    files = {file for folder in run.folders for file in folder.rglob("*") if file.is_file()}
    (companion,) = Path(run.wandb["offline_folder"] + "-benchmarks").glob("*.wandb")
    assert {companion, run.ledger.worker_log} <= files
    assert [file for file in sorted(files) if API_KEY.encode() in bytes(file) + file.read_bytes()] == []


def test_no_secret_is_in_any_output(run, cli, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    output = dict(run.output)
    for command in ("status", "status --json", "report", "logs"):
        status, out, err = cli(*command.split(), run.ledger.output_dir)
        assert status == 0
        output[command] = out + err
    assert all(output.values())
    assert [name for name, text in output.items() if API_KEY in text] == []
