import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from onsave.jobs.job import Job
from onsave.jobs.slurm.script import gpus_per_node, sbatch_environment, sbatch_script
from onsave.settings.jobs import Resources, SlurmSettings

GPU_OPTIONS = ["--gres=gpu:h100:8", "--gpus-per-node 8", "-G 8", "--mem-per-gpu=8G", "--constraint=ib"]


def test_the_script_is_the_golden_one(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/my env/bin/python")
    job = Job(
        name="sft-1",
        command=("python", "train.py"),
        env={"PROMPT": "$(text)"},
        folder=Path("/runs/100% a/sft-1"),
        cwd=Path("/home/it's me"),
        resources=Resources(nodes=2, gpus=8, cpus=64, memory="1GB", time="1-0"),
        launcher="torchrun",
        after=("11", "12"),
        grace=300,
        requeues=3,
    )
    settings = SlurmSettings(
        partition="gpu", account="lab", qos="long", time="5", setup=["module load cuda"], options="#SBATCH --exclusive"
    )
    assert sbatch_script(job, settings) == Path(__file__).with_name("golden.sbatch").read_text()


def test_a_job_without_gpus_inherits_no_request_for_them(make_job):
    settings = SlurmSettings(options=GPU_OPTIONS)
    script = sbatch_script(make_job(), settings)
    assert [option for option in GPU_OPTIONS if option in script] == ["--constraint=ib"]
    assert sbatch_environment(make_job(), settings, {"SBATCH_GRES": "gpu:1", "SBATCH_GPUS_PER_NODE": "1"}) == {}


def test_gpus_asked_for_in_options_replace_ours(make_job):
    script = sbatch_script(make_job(gpus=2), SlurmSettings(options=GPU_OPTIONS[0]))
    assert [line for line in script.splitlines() if "gres" in line] == ["#SBATCH --gres=gpu:h100:8"]


@pytest.mark.parametrize(
    ("option", "gpus"),
    [
        ("--constraint=ib", 1),
        ("--gres=gpu:a100_3g.20gb:3,nvme:9", 3),
        ("--gpus-per-node h100:4", 4),
        ("-G 8", 4),
        ("--tres-per-task=cpu=2,gres/gpu=2", 2),
    ],
)
def test_the_gpus_that_options_ask_for_are_counted(make_job, option, gpus):
    assert gpus_per_node(make_job(gpus=1, nodes=2), SlurmSettings(options=option)) == gpus


def test_the_users_defaults_stay_unless_the_script_says_otherwise(make_job):
    kept = {"SBATCH_ACCOUNT": "lab", "SLURM_CONF": "/c", "NCCL_DEBUG": "INFO"}
    dropped = ["SBATCH_PARTITION", "SBATCH_TIMELIMIT", "SBATCH_JOB_NAME", "SBATCH_WAIT", "SLURM_JOB_ID", "PMIX_RANK"]
    settings = SlurmSettings(partition="gpu", time="5")
    assert sbatch_environment(make_job(), settings, kept | dict.fromkeys(dropped, "1")) == kept


@pytest.mark.parametrize(
    "settings",
    [
        {"options": "--exclusive\ntouch file"},
        {"options": "exclusive"},
        {"options": "--job-name=mine"},
        {"options": "-N 1 -o log"},
        {"partition": "a\nb"},
    ],
)
def test_settings_that_would_break_the_script_are_refused(settings):
    with pytest.raises(ValidationError):
        SlurmSettings(**settings)
