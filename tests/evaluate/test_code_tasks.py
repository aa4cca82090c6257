"""lm-eval's tasks with `unsafe_code` as whole jobs, on made-up items, against a scripted server."""

import json
from pathlib import Path

import pytest
import yaml

from onsave.scores.result import read_result
from tests.support.benchmarks import job_for, kept_answers, run
from tests.support.serving import SCRIPTED, scripted_model

# The "nosy" answer is right only if it can read the test's own variable or file.
SCRIPT = r"""
from pathlib import Path

NOSY = f"__import__('os').environ.get('MADE_UP') or open({str(Path('private').absolute())!r}).read()"

def answer(prompt, times):
    kind = max(("right", "wrong", "nosy"), key=prompt.rfind)
    value = {"right": "'7'", "wrong": "'8'", "nosy": NOSY}[kind]
    if "[BEGIN]" in prompt:
        return f"def f():\n    return {value}\n[DONE]"
    return f"    return {value}\n" if "# body" in prompt else f"str({value})"
"""
OWN_GRADER = """
from helper import EXPECTED

def grade(doc, results):
    try:
        return {"passed": eval(results[0]) == EXPECTED}
    except OSError:
        return {"passed": False}

def metric(references, predictions):
    return grade(None, predictions)["passed"]
"""


def row(kind):
    return {
        "prompt": f"def f():  # body {kind}\n",
        "test": "def check(function):\n    assert function() == '7'",
        "entry_point": "f",
        "text": kind,
        "test_list": ["assert f() == '7'"] * 3,
        "code": f"def f(x):  # {kind}\n    return x",
        "input": "'7'",
        "output": "'7'",
    }


def write_items(folder, subset="default"):
    (folder := Path(folder)).mkdir(parents=True)
    (folder / "test.jsonl").write_text("".join(json.dumps(row(kind)) + "\n" for kind in ("right", "wrong", "nosy")))
    config = {"config_name": subset, "data_files": [{"split": "test", "path": "test.jsonl"}]}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': [config]})}---\n")


def own_task(grader):
    write_items("own")
    Path("own/helper.py").write_text("EXPECTED = '7'")
    Path("own/grader.py").write_text(f"import sys; sys.path.append({str(Path('own').absolute())!r})\n{grader}")
    Path("own/own.yaml").write_text(
        "{task: own, dataset_path: own, test_split: test, unsafe_code: true,\n"
        "doc_to_text: text, doc_to_target: output,\n"
        "process_results: !function grader.grade, generation_kwargs: {until: [END]},\n"
        "metric_list: [{metric: passed, aggregation: mean, higher_is_better: true}]}"
    )
    Path("own/metric.yaml").write_text(
        "{include: own.yaml, task: own_metric, process_results: null,\n"
        "metric_list: [{metric: !function grader.metric, aggregation: mean, higher_is_better: true}]}"
    )
    return {"task_files": "own"}


@pytest.fixture
def job(tmp_path, project, monkeypatch):
    monkeypatch.setenv("MADE_UP", "7")
    Path("private").write_text("7")

    def build(*tasks, **keys):
        entry = {"name": "code", "harness": "lm-eval", "tasks": tasks, "server": SCRIPTED, "chat_template": False}
        return job_for(entry | keys, tmp_path, scripted_model(SCRIPT))

    return build


@pytest.mark.slow
def test_only_right_programs_pass_and_none_reads_a_secret(job):
    write_items("openai/openai_humaneval")
    write_items("google-research-datasets/mbpp", "full")
    write_items("cruxeval-org/cruxeval")
    run(built := job("humaneval", "mbpp", "cruxeval_output", "own", "own_metric", **own_task(OWN_GRADER)))

    names = ["humaneval/pass@1", "mbpp/pass_at_1", "cruxeval_output/pass@1", "own/passed", "own_metric/metric"]
    assert read_result(built.folder).scores == dict.fromkeys(names, pytest.approx(1 / 3))
    passed = [answer["id"] for answer in kept_answers(built.folder) if any(answer["scores"].values())]
    assert sorted(passed) == ["cruxeval_output/0", "humaneval/0", "mbpp/0", "own/0", "own_metric/0"]


@pytest.mark.slow
@pytest.mark.extended
def test_a_grader_that_fails_in_the_sandbox_gives_no_score(job):
    built = job(
        "own",
        **own_task("def grade(doc, results):\n    return {'passed': open('private').read() == '7'}\nmetric = grade"),
    )
    assert "failed in the sandbox: FileNotFoundError" in run(built, status=1)
    assert not (built.folder / "result.json").exists()


@pytest.mark.slow
@pytest.mark.extended
def test_without_a_sandbox_the_job_fails_before_it_asks_the_model(job, monkeypatch, tmp_path):
    built = job("own", **own_task(OWN_GRADER))
    built.env["PATH"] = str(tmp_path)
    assert "apt install bubblewrap" in run(built, status=1)
    assert not Path("requests.jsonl").exists()
