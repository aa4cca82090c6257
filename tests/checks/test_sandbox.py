"""Benchmarks that run model-written code are refused before step 1 where no sandbox works, and only there."""

import shutil
from pathlib import Path

import pytest

from tests.support.benchmarks import problems
from tests.support.needs import missing
from tests.support.projects import lighteval, offline_lighteval, project  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def refusals(*entries):
    entries = [
        {"name": task, "harness": "lm-eval", "tasks": [task]} | keys if keys is not None else task
        for task, keys in entries
    ]
    found = [problem for problem in problems(*entries, scheduler="local") if "sandbox" in str(problem)]
    assert all("apt install bubblewrap" in str(problem) and not problem.warning for problem in found)
    return [str(problem).split('"')[1] for problem in found]


def own_tasks():
    Path("own").mkdir()
    Path("own/_base").write_text("unsafe_code: true")
    Path("own/grader.py").write_text("def grade(doc, results): exec(results[0])")
    Path("own/a.yaml").write_text("{include: _base, task: runs, tag: tagged, process_results: !function grader.grade}")
    Path("own/b.yaml").write_text("{group: both, task: [reads, runs]}")
    Path("own/c.yaml").write_text("{task: reads, process_results: !function grader.grade}")
    return [(name, {"task_files": "own"}) for name in ("runs", "tagged", "both", "reads")]


BUILT_IN = [(name, {}) for name in ("humaneval_plus", "mbpp", "cruxeval_input", "longproc_countdown_2k", "gsm8k")]


def test_nothing_is_refused_with_bubblewrap():
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    assert refusals(*own_tasks(), *BUILT_IN) == []


def test_without_bubblewrap_only_tasks_that_run_code_in_their_own_way_are_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert refusals(*own_tasks(), *BUILT_IN) == ["runs", "tagged", "both", "longproc_countdown_2k"]


def test_without_any_sandbox_all_code_tasks_are_refused(lighteval, monkeypatch, tmp_path):  # noqa: F811
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libseccomp.so.2").write_text("not a library" * 10)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "lib"))
    refused = refusals(*BUILT_IN, ("lcb", None), ("aime24", None))
    assert refused == [*(name for name, _ in BUILT_IN[:-1]), "lcb"]
