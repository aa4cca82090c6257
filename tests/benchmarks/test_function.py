import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from onsave import Benchmark, OnsaveError, register_benchmark
from onsave.benchmarks.objects import pack
from onsave.benchmarks.resolve import definition_of
from onsave.benchmarks.revision import Revision
from onsave.scores.result import read_result
from tests.support.benchmarks import job_for, problems, resolved, run

MODULE = """
from beside import OFFSET

def score(revision, scale=1):
    return {"step": revision.step * scale + OFFSET, "prompt": len(revision.system_prompt), "step_stderr": 0.5}
"""
SCRIPT = """
import torch
from onsave import Benchmark
from onsave.benchmarks.resolve import definition_of, resolve_benchmarks
from onsave.settings.parse import parse_settings

def score(revision, words, ids):
    return {"n": len(words)}

benchmark = Benchmark(score).with_parameters(words={"nested": set("abcdefgh")}, ids=torch.arange(5))
print(definition_of(*resolve_benchmarks(parse_settings({"benchmarks": [benchmark]}), None)))
"""


def benchmark(name="mine"):
    return Benchmark(lambda revision, **data: {key: np.mean(list(data[key])) for key in data}, name=name)


@pytest.fixture
def evals(tmp_path):
    (tmp_path / "evals.py").write_text(MODULE)
    (tmp_path / "beside.py").write_text("OFFSET = 2")


@pytest.mark.parametrize("reference", ["evals:score", "evals.py:score"])
def test_a_recipe_names_a_function(tmp_path, evals, reference):
    entry = {"name": "mine", "function": reference}
    assert problems(entry) == []
    assert "evals" not in sys.modules
    run(job := job_for(entry, tmp_path, system_prompt="four"))
    result = read_result(job.folder)
    assert (result.scores, result.stderr) == ({"step": 42, "prompt": 4}, {"step": 0.5})


def test_a_job_finds_modules_where_training_did(tmp_path, evals, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    from evals import score

    try:
        run(job := job_for(Benchmark(score).with_parameters(scale=2), tmp_path))
    finally:
        del sys.modules["evals"], sys.modules["beside"]
    assert read_result(job.folder).scores["step"] == 82


@pytest.mark.slow
def test_bound_data_reaches_the_function(tmp_path):
    import torch

    entry = benchmark().with_parameters(a={1, 2, 6}, b=[0]).with_parameters(b=torch.tensor([1.0, 4.0]))
    run(job := job_for(entry, tmp_path))
    assert read_result(job.folder).scores == {"a": 3, "b": 2.5}


def test_data_is_stored_once_however_many_use_it(tmp_path):
    data, objects = list(range(100_000)), tmp_path / "objects"
    entries = [benchmark("one").with_parameters(a=data), benchmark("two").with_parameters(b=list(data), c=data)]
    assert resolved(*entries) == resolved(*entries, objects=objects)
    (stored,) = [path for path in objects.iterdir() if path.stat().st_size > 100_000]
    before = stored.stat()
    job = job_for(entries[0], tmp_path)
    assert (stored.stat().st_ino, stored.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert len(str(job)) < 5000


def test_damaged_data_fails_the_job_with_the_reason(tmp_path):
    job = job_for(benchmark().with_parameters(a=[1]), tmp_path)
    for path in (tmp_path / "objects").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert "missing or damaged" in run(job, status=1)


def test_both_methods_return_a_new_benchmark():
    plain = benchmark()
    variants = [plain.with_parameters(a=[1]), plain.with_parameters(a=[2]), plain.with_resources(gpus=2), plain]
    one, two, sized, unchanged = (resolved(variant)[0] for variant in variants)
    assert (unchanged.resources, unchanged.resolved.parameters, sized.resources.gpus) == (None, {}, 2)
    assert definition_of(sized) == definition_of(unchanged) != definition_of(one) != definition_of(two)


@pytest.mark.slow
def test_the_definition_survives_a_restart_with_other_training_settings(tmp_path):
    def definition(seed, script):
        (tmp_path / "train.py").write_text(script)
        return subprocess.check_output([sys.executable, "train.py"], env={**os.environ, "PYTHONHASHSEED": seed})

    assert definition("1", SCRIPT) == definition("2", "rate = 2\n" + SCRIPT)


def test_a_function_chooses_resources_for_each_revision(tmp_path):
    entry = benchmark().with_resources(gpus=8).with_resources(lambda revision: {"gpus": revision.parameters // 10})
    jobs = [job_for(entry, tmp_path, Revision("m", "", 1, {"parameters": count})) for count in (5, 30)]
    assert [job.resources.gpus for job in jobs] == [0, 3]


@pytest.mark.parametrize(
    ("sizer", "message"),
    [(lambda _: 1 / 0, "failed at step 40: ZeroDivisionError"), (lambda _: {"gpu": 1}, 'Did you mean "gpus"')],
)
def test_a_bad_resource_function_fails_that_job(tmp_path, sizer, message):
    with pytest.raises(OnsaveError, match=message):
        job_for(benchmark().with_resources(sizer), tmp_path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _: {"a": float("nan")}, "not a finite number"),
        (lambda _: None, "not an object"),
        (lambda _: 1 / 0, "Zero"),
    ],
)
def test_a_function_without_scores_fails_its_job(tmp_path, function, message):
    assert message in run(job_for(Benchmark(function), tmp_path), status=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Benchmark("evals:score"), "plain function"),
        (lambda: benchmark("a/b"), "cannot name"),
        (lambda: benchmark().with_resources(gpus=-1), "resources.gpus"),
        (lambda: benchmark().with_resources(2), "either resources"),
    ],
)
def test_misuse_is_refused_at_once(make, message):
    with pytest.raises(OnsaveError, match=message):
        make()


def test_unpicklable_objects_and_tokens_are_found_before_training():
    (problem,) = problems(benchmark().with_parameters(lock=threading.Lock()))
    assert 'the parameter "lock" cannot be pickled' in problem.message
    (problem,) = problems(benchmark().with_parameters(args={"token": "planted-secret"}), hub_token="planted-secret")
    assert "holds the Hub token" in problem.message


def test_names_that_stored_pickles_contain_do_not_change():
    import torch

    assert (Benchmark.__module__, Revision.__module__) == ("onsave.benchmarks.function", "onsave.benchmarks.revision")
    assert register_benchmark.__module__ == "onsave.benchmarks.catalogue"
    assert vars(benchmark()).keys() == {"_function", "_parameters", "_sizer", "_keys"}
    pickled = pack(torch.zeros(1))
    assert b"onsave.benchmarks.objects" in pickled
    assert b"_tensor_from" in pickled
