"""One real training run with all four trackers. Step 4's score comes during training, and step 2's after it."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from onsave.trackers import Scores, deliver, locate
from tests.support import ranks, trackers

pytestmark = pytest.mark.slow

KEY = "benchmarks/dates/exact_match"
EARLY = Scores(4, "dates", {"exact_match": 0.75})
LATE = Scores(2, "dates", {"exact_match": 0.25, "pass@1:<b>": 0.5})
CURVE = [(2, 0.25), (4, 0.75)]
STEPS = [1, 2, 3, 4, 5, 6]
API_KEY = "0123456789" * 4


def train(output_dir):
    import wandb
    from transformers import TrainerCallback

    from tests.support import tiny

    seen = {}

    class Deliver(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            seen["where"] = locate(args.report_to, args)

        def on_save(self, args, state, control, **kwargs):
            if state.global_step == EARLY.step:
                for name, where in seen["where"].items():
                    deliver(name, where, [EARLY])
                seen["live_status"] = trackers.mlflow_status(seen["where"]["mlflow"])

    logging = {"report_to": trackers.ALL, "logging_strategy": "steps", "logging_steps": 1}
    tiny.trainer(output_dir, callbacks=[Deliver()], max_steps=STEPS[-1], **logging).train()
    wandb.finish()
    return seen


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with trackers")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in trackers.offline(folder).items():
            patch.setenv(name, value)
        patch.chdir(folder)
        training = {"WANDB_API_KEY": API_KEY, "WANDB_RUN_ID": "abc123", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
        (seen,) = ranks.run(train, folder / "out", env=training)
        where = json.loads(json.dumps(seen["where"]))
        final_status = trackers.mlflow_status(where["mlflow"])
        # As for `onsave sync` in another shell: only the record says where the runs are.
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        for name in ("MLFLOW_TRACKING_URI", "TRACKIO_DIR", "WANDB_DIR"):
            patch.delenv(name)
        for name in trackers.ALL:
            deliver(name, where[name], [LATE, LATE] if name == "trackio" else [LATE])
        yield SimpleNamespace(**where, where=where, live_status=seen["live_status"], final_status=final_status)


def test_tensorboard_has_the_curve_in_order_and_all_of_training(run):
    folder = Path(run.tensorboard["folder"])
    assert trackers.tensorboard_curves(folder / "benchmarks")[KEY] == CURVE
    assert [step for step, _ in trackers.tensorboard_curves(folder)["train/loss"]] == STEPS
    assert len(list(folder.glob("*tfevents*"))) == 1


def test_mlflow_has_the_curve_in_the_training_run(run):
    assert trackers.mlflow_curve(run.mlflow, KEY) == CURVE
    assert trackers.mlflow_curve(run.mlflow, "benchmarks/dates/pass_1:_b_") == [(2, 0.5)]
    assert [step for step, _ in trackers.mlflow_curve(run.mlflow, "loss")] == STEPS


def test_the_mlflow_run_keeps_its_status(run):
    assert run.live_status == ("RUNNING", None)
    assert run.final_status[0] == "FINISHED"
    assert trackers.mlflow_status(run.mlflow) == run.final_status


def test_trackio_has_the_curve_in_the_training_run_with_no_repeats(run):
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


def test_no_secret_is_stored(run):
    assert API_KEY not in json.dumps(run.where)
    files = [file for file in Path(run.wandb["offline_folder"] + "-benchmarks").rglob("*") if file.is_file()]
    assert files
    assert not any(API_KEY.encode() in file.read_bytes() for file in files)
