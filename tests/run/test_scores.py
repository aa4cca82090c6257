"""What a run records for its curve, and how Python gets it back."""

import json

import pytest

import onsave
from onsave.checkpoints.progress import Progress
from onsave.ledger.ledger import Ledger
from tests.support import ranks, runs, tiny


def train_and_wait_for_slurm(out):
    trainer = tiny.trainer(
        out, include_num_input_tokens_seen=True, logging_strategy="steps", logging_steps=1, hub_token="hf_" + "x" * 30
    )
    manager = onsave.attach(trainer, benchmarks=[runs.probe()], scheduler="slurm", averages={"mean": "probe/step"})
    trainer.train()
    manager.wait()
    manager.wait(jobs=True)
    return manager.scores(), trainer.state.log_history


@pytest.mark.slow
def test_python_can_wait_for_jobs_on_slurm_and_read_their_scores(out, slurm):
    [(rows, log)] = ranks.run(train_and_wait_for_slurm, out)
    assert [(row["step"], row["value"]) for row in rows if row["benchmark"] == "averages"] == [(2, 2), (4, 4)]
    view = Ledger(out).read()
    assert [job.state for entry in view.saves for job in entry.jobs.values()] == ["done", "done"]
    for entry in view.saves:
        [logged] = [line for line in log if line["step"] == entry.step and "loss" in line]
        wanted = logged["num_input_tokens_seen"], logged["epoch"], logged["loss"]
        assert (entry.record.tokens, entry.record.epoch, entry.record.loss) == wanted and entry.record.tokens > 0
    assert view.run.arguments["max_steps"] == 4 and "hf_x" not in json.dumps(view.run.arguments)


@pytest.mark.parametrize(
    ("state", "progress"),
    [
        ({"global_step": 0}, Progress(0, 0)),
        ({"global_step": 5, "num_input_tokens_seen": 0, "epoch": 0.5}, Progress(None, 0.5)),
        ({"global_step": 5, "log_history": [{"loss": 2}, {"loss": 1}, {"eval_loss": 3}]}, Progress(loss=1)),
        ({"global_step": 5, "log_history": [{"loss": 2}, {"loss": float("nan")}]}, Progress()),
    ],
)
def test_what_is_not_known_is_not_recorded(state, progress):
    assert Progress.of_trainer_state(state) == progress
