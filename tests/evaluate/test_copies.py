"""The real harnesses with several copies of the model, as on a node with several GPUs. The copies run on the CPU."""

import os
from pathlib import Path

import pytest

from onsave.benchmarks.revision import Revision
from onsave.scores.result import read_result
from onsave.stores.model_facts import describe_model
from tests.support import tiny
from tests.support.benchmarks import edit, job_for, kept_answers, run

pytestmark = pytest.mark.slow

COUNT_GPUS = """
import os, torch
torch.cuda.device_count = lambda: int(os.environ["TEST_GPUS"])
"""
LM_EVAL = {"harness": "lm-eval", "task_files": "tasks"}
LIGHTEVAL = {"harness": "lighteval", "tasks": "letters", "task_files": "tasks/letters.py"}


@pytest.fixture
def score(tmp_path, tasks, lighteval, monkeypatch):
    """Runs an entry on a number of GPUs. Gives its scores, and its answers in the order of their items."""
    model = tiny.save_model(tmp_path / "model", initializer_range=0.5)
    edit("tasks/letters/test.jsonl", "m p x", "m p x a b c")  # so that a batch needs padding
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(COUNT_GPUS)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def score(entry, gpus):
        monkeypatch.setenv("TEST_GPUS", str(gpus))
        (folder := tmp_path / f"{gpus} GPUs").mkdir()
        entry = {"name": "b", "backend": "hf", "resources": {"gpus": gpus}, **entry}
        run(job := job_for(entry, folder, Revision(str(model), "", 1, describe_model(model, None))))
        answers = sorted(kept_answers(job.folder), key=lambda answer: (answer["id"], answer["sample"]))
        return read_result(job.folder).scores, answers

    return score


@pytest.mark.parametrize(
    "entry",
    [LM_EVAL | {"tasks": ["letters", "spell"]}, pytest.param(LIGHTEVAL, marks=pytest.mark.extended)],
    ids=["lm-eval", "lighteval"],
)
def test_examples_and_samples_do_not_depend_on_the_gpus_or_the_batch(score, entry):
    entry = entry | {"limit": 5, "num_fewshot": 2, "samples": 2, "generation": {"temperature": 1}}
    (expected, expected_answers), (scores, answers) = score(entry, gpus=0), score(entry | {"batch_size": 3}, gpus=2)
    assert scores == pytest.approx(expected, rel=1e-4)
    assert answers == [{**answer, "scores": pytest.approx(answer["scores"], rel=1e-4)} for answer in expected_answers]
    assert len(answers) == (15 if entry["harness"] == "lm-eval" else 10)


@pytest.mark.extended
def test_lighteval_compares_choices_in_a_task_with_two_splits(score):
    """lighteval knows an item only by its number in its split."""
    accuracy = "[__import__('lighteval.metrics.metrics', fromlist='_').Metrics.loglikelihood_acc]"
    edit("tasks/letters.py", "[CHECKSUM]", accuracy)
    edit("tasks/letters.py", '[row["answer"]]', '[" " + row["answer"], " a b"]')
    edit("tasks/letters.py", 'evaluation_splits=["test"]', 'evaluation_splits=["test", "validation"]')
    Path("tasks/letters/validation.jsonl").write_text('{"question": "a b c", "answer": "d"}')
    (expected, expected_answers), (scores, answers) = score(LIGHTEVAL, gpus=0), score(LIGHTEVAL, gpus=2)
    assert scores == expected
    likelihoods = [pytest.approx(answer["loglikelihoods"], rel=1e-4) for answer in expected_answers]
    assert [answer["loglikelihoods"] for answer in answers] == likelihoods
    assert len({tuple(answer["loglikelihoods"]) for answer in answers}) == len(answers) == 7
