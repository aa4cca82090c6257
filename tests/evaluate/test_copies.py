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

# lm-eval divides the items among its processes only if torch counts several GPUs.
COUNT_GPUS = """
import os, torch
torch.cuda.device_count = lambda: int(os.environ["TEST_GPUS"])
"""
# An open process group aborts a process at its exit only now and then. This makes it fail each time.
FAIL_IF_GROUP_IS_OPEN = """
import atexit
atexit.register(lambda: torch.distributed.is_initialized() and os._exit(99))
"""
LM_EVAL = {"harness": "lm-eval", "task_files": "tasks"}
# With a larger batch, the first copy would get all items.
LIGHTEVAL = {"harness": "lighteval", "tasks": "letters", "task_files": "tasks/letters.py", "batch_size": 1}
FOUR_TASKS = """
from dataclasses import replace

def ending_in(letter):
    return lambda row, name: question({**row, "question": f"{row['question']} {letter}"}, name)

TASKS_TABLE = [replace(TASKS_TABLE[0], name=letter, prompt_function=ending_in(letter)) for letter in "abcd"]
"""
# lighteval's search for a batch size then ends as it does when even one item is too large.
NO_MEMORY_ON_RANK_1 = """
import os
from lighteval.models.transformers import transformers_model

if os.environ.get("RANK") == "1":
    transformers_model.STARTING_BATCH_SIZE = 0
"""


@pytest.fixture
def score(tmp_path, tasks, lighteval, monkeypatch):
    """Runs an entry on a number of GPUs. Gives its scores, and its answers in the order of their items."""
    model = tiny.save_model(tmp_path / "model", initializer_range=0.5)
    edit("tasks/letters/test.jsonl", "m p x", "m p x a b c")  # so that a batch needs padding
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(COUNT_GPUS + FAIL_IF_GROUP_IS_OPEN)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")

    def score(entry, gpus):
        monkeypatch.setenv("TEST_GPUS", str(gpus))
        (folder := tmp_path / f"{gpus} GPUs").mkdir()
        entry = {"name": "b", "resources": {"gpus": gpus}, **entry}
        run(job := job_for(entry, folder, Revision(str(model), "", 1, describe_model(model, None))))
        answers = sorted(kept_answers(job.folder), key=lambda answer: (answer["id"], answer["sample"]))
        return read_result(job.folder).scores, answers

    return score


def add_to_task_file(code):
    with Path("tasks/letters.py").open("a") as file:
        file.write(code)


def test_lm_eval_gives_the_answers_of_one_process(score):
    entry = LM_EVAL | {"tasks": ["letters", "spell"], "limit": 5}  # so that one copy has fewer items
    (expected, expected_answers), (scores, answers) = score(entry, gpus=0), score(entry, gpus=2)
    assert scores == pytest.approx(expected, rel=1e-4)
    assert answers == [{**answer, "scores": pytest.approx(answer["scores"], rel=1e-4)} for answer in expected_answers]
    assert len(answers) == 10


@pytest.mark.parametrize("cause", ["limit", pytest.param("small task", marks=pytest.mark.extended)])
def test_lm_eval_scores_fewer_items_than_there_are_copies(score, cause):
    """As in `onsave check --trial`."""
    if cause == "small task":
        edit(
            "tasks/spell.yaml", "test_split: test", "test_split: test\ndataset_kwargs: {data_files: {test: one.jsonl}}"
        )
        Path("tasks/letters/one.jsonl").write_text('{"question": "v t k", "answer": "g"}')
    entry = LM_EVAL | {"tasks": ["letters", "spell"], "limit": 1 if cause == "limit" else None}
    scores, answers = score(entry, gpus=2)
    assert [answer["id"] for answer in answers] == [*(f"letters/{n}" for n in range(entry["limit"] or 6)), "spell/0"]
    assert scores["spell/checksum"] == answers[-1]["scores"]["spell/checksum"]


@pytest.mark.extended
@pytest.mark.parametrize("entry", [LM_EVAL | {"tasks": "spell"}, LIGHTEVAL], ids=["lm-eval", "lighteval"])
def test_each_copy_samples_with_its_own_seed(score, entry):
    """With one seed the items' errors are not independent, and the standard error is too small."""
    Path("tasks/letters/test.jsonl").write_text('{"question": "v t k", "answer": "g"}\n' * 2)
    _, answers = score(entry | {"samples": 2, "generation": {"temperature": 5}}, gpus=2)
    assert len({answer["output"] for answer in answers}) == len(answers) == 4


@pytest.mark.extended
@pytest.mark.parametrize(("items", "batch_size"), [(5, 2), (5, None), (1, 1)])
def test_lighteval_gives_the_answers_of_one_process(score, items, batch_size):
    entry = LIGHTEVAL | {"limit": items}
    scores, answers = score(entry | {"batch_size": batch_size}, gpus=2)
    assert (scores, answers) == score(entry, gpus=0)
    assert len(answers) == items


def test_lighteval_grades_each_answer_against_its_own_task(score, monkeypatch):
    """It takes the order of its tasks from a set, and gathers the copies' answers by position."""
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    add_to_task_file(FOUR_TASKS)
    entry = LIGHTEVAL | {"tasks": list("abcd")}
    assert score(entry, gpus=2) == score(entry, gpus=0)


@pytest.mark.extended
def test_the_copies_of_lighteval_agree_on_a_batch_size(score):
    add_to_task_file(NO_MEMORY_ON_RANK_1)
    assert score(LIGHTEVAL | {"batch_size": None}, gpus=2) == score(LIGHTEVAL, gpus=0)


@pytest.mark.extended
def test_lighteval_compares_choices_in_a_task_with_two_splits(score):
    """lighteval's cache is one file for all copies, and knows an item only by its number in its split."""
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
