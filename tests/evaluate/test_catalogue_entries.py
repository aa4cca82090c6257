"""Each built-in entry with its real prompt and grader, on made-up items in its data set's form.

Of three items, the server answers two right and one wrong, as the prompt asks or in another usual way. Its reasoning
always holds the opposite answer.
"""

import base64
import json
import pickle
import zlib
from pathlib import Path

import pytest
import yaml

from onsave.benchmarks.catalogue import Catalogue
from onsave.checks.data_sets import DATA_SETS
from onsave.evaluate.harnesses.scripts.onsave_grading.final_answers import VERSION
from onsave.scores.result import read_result
from tests.support.benchmarks import job_for, run
from tests.support.serving import SCRIPTED, requests_received, scripted_model

SCRIPT = r"""
import re

def answer(prompt, times):
    def say(word, number):
        if "Python program" in prompt:
            return f"```python\nimport sys\nprint(len(sys.stdin.buffer.read()) + {number})\n```"
        if letter := re.search(rf"(?m)^([A-D])\) {word}$", prompt):
            return ["Answer: {}", "**Answer:** {}", r"So $\boxed{{{}}}$"][times % 3].format(letter[1])
        if "keyword" in prompt:
            return word
        forms = ["**{}**", "ANSWER: {}", r"The final answer is: $\boxed{{{}}}$. I hope it is correct", "${}.00"]
        form = "#### {}" if "plain" in prompt and "Question:" in prompt else forms[times % 4]
        return f"A first try gives {83 - number}.\n{form.format(number)}"

    right, wrong = say("good", 42), say("poor", 41)
    thought, said = (right, wrong) if "hard" in prompt else (wrong, right)
    return f"<think>{thought}</think>\n{said}"

def is_likely(text):
    question = text.rpartition("one?")[0][-5:]
    return text.endswith(("good", " B")) != (question == "hard ")
"""
DOUBLED = """
from lighteval.metrics.metrics_sample import ExactMatches
from lighteval.metrics.utils.metric_utils import CorpusLevelMetric
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc, SamplingMethod

def prompt(line, task_name):
    return Doc(query=line["question"], choices=["True"], gold_index=0, task_name=task_name)

metric = CorpusLevelMetric("doubled", True, SamplingMethod.GENERATIVE, ExactMatches(), lambda x: 2 * sum(x) / len(x))
TASKS_TABLE = [LightevalTaskConfig("own", prompt, "own", "default", [metric], evaluation_splits=["train"])]
"""
CHOICES = ["poor", "good", "weak", "lame"]
TESTS = json.dumps([{"input": "", "output": "42\n", "testtype": "stdin"}])


def row(question):
    """The columns of all the data sets, except those that two of them use differently."""
    return {
        **dict.fromkeys(["problem", "question", "Question", "question_content", "ctx_a"], question),
        "solution": r"It is $\boxed{42}$.",
        "Correct Answer": "good",
        **{f"Incorrect Answer {number}": word for number, word in enumerate(["poor", "weak", "lame"], 1)},
        "starter_code": "",
        "public_test_cases": TESTS,
        "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(TESTS))).decode(),
        "metadata": "{}",
        "key": 1,
        "prompt": f"{question} Use the keyword good.",
        "instruction_id_list": ["keywords:existence"],
        "kwargs": [{"keywords": ["good"]}],
        "answerKey": "B",
        "activity_label": "Choosing",
        "ctx_b": "it is",
        "endings": CHOICES,
        "label": "1",
    }


MATH = {"answer": "42"}
ARC = {"choices": {"text": CHOICES, "label": list("ABCD")}}
AIME = ["pass@k:k=1", "avg@n:n=1"]
IFEVAL = [f"{level}_level_{kind}_acc" for level in ("prompt", "inst") for kind in ("strict", "loose")]
# name: the data set, its subset, the split that is scored, further columns, and the metrics
ENTRIES = {
    "aime24": ("HuggingFaceH4/aime_2024", "default", "train", MATH, AIME),
    "aime25": ("yentinglin/aime_2025", "default", "train", MATH, ["pass@k:k=1&n=1", "avg@n:n=1"]),
    "math_500": ("HuggingFaceH4/MATH-500", "default", "test", MATH, ["pass@k:k=1&n=1"]),
    "gpqa": ("Idavidrein/gpqa", "gpqa_diamond", "train", {}, ["gpqa_pass@k:k=1"]),
    "lcb": ("lighteval/code_generation_lite", "v4_v5", "test", {}, ["codegen_pass@1:16"]),
    "lcb_v4": ("lighteval/code_generation_lite", "v4", "test", {}, ["codegen_pass@1:16"]),
    "gsm8k": ("openai/gsm8k", "main", "test", {"answer": "#### 42"}, ["exact_match"]),
    "ifeval": ("google/IFEval", "default", "train", {}, IFEVAL),
    "mmlu": ("cais/mmlu", None, "test", {"choices": CHOICES, "answer": 1}, ["acc"]),
    "arc_challenge": ("allenai/ai2_arc", "ARC-Challenge", "test", ARC, ["acc", "acc_norm"]),
    "hellaswag": ("Rowan/hellaswag", "default", "validation", {}, ["acc", "acc_norm"]),
}
STRICT = ".strict-match"
FURTHER_METRICS = {
    name: [each + STRICT for each in ENTRIES[name][4]] for name in ("aime24", "aime25", "math_500", "gpqa")
}
FURTHER_METRICS["gsm8k"] = ["exact_match" + STRICT, "exact_match.flexible-extract"]
IN_EVERY_RUN = ("gsm8k", "lcb_v4", "math_500")


def write_data_set(repo, subsets, scored, columns):
    """`load_dataset` takes a folder of that name in the working directory before it asks the Hub."""
    (folder := Path(repo)).mkdir(parents=True)
    files = {"scored": ["An easy one?", "A hard one?", "A plain one?"], "shots": [f"No. {n}?" for n in range(26)]}
    for name, questions in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row(text) | columns) + "\n" for text in questions))
    splits = {**dict.fromkeys(["train", "dev", "validation"], "shots"), scored: "scored"}
    data_files = [{"split": split, "path": f"{name}.jsonl"} for split, name in splits.items()]
    configs = [{"config_name": subset, "data_files": data_files} for subset in subsets]
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")


def mmlu_subjects():
    from lm_eval import tasks

    return [file.stem.removeprefix("mmlu_") for file in Path(tasks.__file__).parent.glob("mmlu/default/mmlu_*.yaml")]


def test_all_entries_are_listed():
    entries = Catalogue().entries
    assert ENTRIES.keys() == entries.keys()
    assert {entry.backend for entry in entries.values()} == {"auto"}
    assert {name: DATA_SETS[entry.tasks[0]].repo for name, entry in entries.items()} == {
        name: listed[0] for name, listed in ENTRIES.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.extended) for name in ENTRIES]
)
def test_right_answers_score_and_wrong_ones_do_not(tmp_path, lighteval, name):
    repo, subset, split, columns, metrics = ENTRIES[name]
    write_data_set(repo, [subset] if subset else mmlu_subjects(), split, columns)
    entry = Catalogue().entries[name]
    run(job := job_for({"name": name, "server": SCRIPTED}, tmp_path, scripted_model(SCRIPT)))

    result, requests = read_result(job.folder), requests_received()
    assert {metric: result.scores[metric] for metric in metrics} == dict.fromkeys(metrics, pytest.approx(2 / 3))
    assert next(iter(result.scores)) == metrics[0]  # the first one ranks the steps
    assert result.scores.keys() == {*metrics, *FURTHER_METRICS.get(name, [])}
    if name == "gsm8k":
        assert result.scores["exact_match" + STRICT] == pytest.approx(1 / 3)
    (report,) = job.folder.rglob("results_*.json")  # its versions go into the digest of the grader
    is_graded_by_onsave = name in FURTHER_METRICS or name.startswith("lcb")
    assert (VERSION in str(json.loads(report.read_bytes())["versions"])) == is_graded_by_onsave
    if name != "mmlu":  # it has 57 times three items
        assert result.stderr[metrics[0]] == pytest.approx(1 / 3)  # over three items, however many samples
    assert result.truncated == (None if entry.chat_template is False else 0)
    if entry.samples:
        assert len(requests) == len({request["seed"] for request in requests}) == 3 * entry.samples
        assert {(r["temperature"], r["top_p"]) for r in requests} == {(0.6, 0.95)}
        assert {len(r["text"]) + r["max_tokens"] for r in requests} == {32768}  # all that the context has left


@pytest.mark.slow
@pytest.mark.extended
def test_a_metric_of_lighteval_that_is_no_mean_has_the_right_standard_error(tmp_path, lighteval):
    """The metric is twice a mean, so its standard error is known."""
    write_data_set("own", ["default"], "test", {})
    Path("doubled.py").write_text(DOUBLED)
    entry = {"name": "own", "harness": "lighteval", "tasks": ["own"], "task_files": "doubled.py", "server": SCRIPTED}
    model = scripted_model("def answer(prompt, times): return str('1' in prompt)")
    run(job := job_for(entry, tmp_path, model))

    result, share = read_result(job.folder), 12 / 26
    assert result.scores == {"doubled": pytest.approx(2 * share)}
    assert result.stderr == {"doubled": pytest.approx(2 * (share * (1 - share) / 26) ** 0.5, rel=0.1)}
