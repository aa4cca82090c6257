"""`backend: auto` keeps one engine for the whole curve."""

from dataclasses import replace
from pathlib import Path

import pytest

from onsave.base.errors import OnsaveError
from onsave.benchmarks.job import CurveEngine, JobInput
from onsave.evaluate.engine_choice import chosen_engine
from tests.support.benchmarks import job_for
from tests.support.serving import install_scripted_vllm

ENTRY = {"name": "b", "harness": "lm-eval", "tasks": "t"}


def job_input(gpus, engine="", curve="curve", **keys):
    job = job_for({**ENTRY, "resources": {"gpus": gpus}, **keys}, Path.cwd())
    built = replace(JobInput.from_env(job.env), curve=CurveEngine(engine, Path("engines", curve).absolute()))
    return JobInput.from_env(built.to_env())


def engine_of(*arguments, **keys):
    with chosen_engine(job_input(*arguments, **keys)) as name:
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
    with pytest.raises(OnsaveError, match="cannot load"), chosen_engine(job_input(1)):
        raise OnsaveError("it cannot load")
    assert engine_of(0) == "hf"
