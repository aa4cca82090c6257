"""`backend: auto` keeps one engine for the whole curve."""

from dataclasses import replace
from pathlib import Path

import pytest

from onsave.base.errors import OnsaveError
from onsave.benchmarks.job import CurveEngine, JobInput
from onsave.benchmarks.revision import Revision
from onsave.evaluate.engine_choice import chosen_engine
from onsave.scores.method import Method, write_method
from tests.support.benchmarks import job_for
from tests.support.serving import install_scripted_vllm

ENTRY = {"name": "b", "harness": "lm-eval", "tasks": "t"}
MODEL = Revision(".", "", 1)


def job_input(gpus, engine="", curve="curve", **keys):
    job = job_for({**ENTRY, "resources": {"gpus": gpus}, **keys}, Path.cwd())
    built = replace(JobInput.from_env(job.env), curve=CurveEngine(engine, Path("engines", curve).absolute()))
    return JobInput.from_env(built.to_env())


def engine_of(*arguments, **keys):
    with chosen_engine(job_input(*arguments, **keys), MODEL) as name:
        return name


def test_auto_is_the_default_and_takes_vllm_where_it_can_run():
    assert engine_of(1, curve="a") == "hf"
    install_scripted_vllm()
    assert (engine_of(0, curve="b"), engine_of(1, curve="c"), engine_of(1, backend="hf")) == ("hf", "vllm", "hf")


def test_jobs_that_start_before_the_first_result_follow_the_first_job():
    assert engine_of(1) == "hf"
    install_scripted_vllm()
    assert engine_of(1) == "hf"


def test_the_engine_of_the_results_is_kept_or_the_job_fails_with_the_remedy():
    with pytest.raises(OnsaveError, match=r"scored with vLLM.*not installed.*set backend: hf"):
        engine_of(1, "vllm")
    install_scripted_vllm()
    assert (engine_of(1, "hf"), engine_of(1, "vllm")) == ("hf", "vllm")


def test_an_engine_that_did_not_start_binds_no_later_job():
    install_scripted_vllm()
    with pytest.raises(OnsaveError, match=r"cannot load\n.*set backend: hf"), chosen_engine(job_input(1), MODEL):
        raise OnsaveError("it cannot load")
    assert engine_of(0) == "hf"


@pytest.mark.parametrize(
    ("file", "text"),
    [("config.json", '{"is_encoder_decoder": true}'), ("adapter_config.json", '{"num_virtual_tokens": 8}')],
)
def test_a_model_that_vllm_does_not_run_gets_transformers(file, text):
    install_scripted_vllm()
    Path(file).write_text(text)
    assert engine_of(1) == "hf"


def test_a_job_is_told_the_engine_of_its_curve(rig):
    run = rig(benchmarks=[ENTRY, {**ENTRY, "name": "other"}])
    run.save(1), run.save(2), run.score({})
    curves = {job.name: JobInput.from_env(job.env).curve for job in run.queue.submitted}
    assert len(curves) == 4 and len(set(curves.values())) == 2 and not any(curve.engine for curve in curves.values())

    first = next(job for job in run.queue.submitted if "-b-" in job.name)
    run.queue.end(first, m=1)
    write_method(first.folder, Method(engine="vllm"))
    run.dispatch(), run.save(3), run.score({})
    later = [JobInput.from_env(job.env) for job in run.queue.submitted[4:]]
    assert {job.benchmark.name: job.curve.engine for job in later} == {"b": "vllm", "other": ""}
