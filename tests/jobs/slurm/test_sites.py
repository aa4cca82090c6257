"""What real sites configure: shares of a node, maintenance, limits, containers and several clusters."""

import json
import os
import re
import sys

import pytest

from onsave.jobs.job import JobPostponed, JobRefused, SchedulerUnavailable, SubmissionFailed
from onsave.jobs.slurm.scheduler import SlurmScheduler
from onsave.settings.run import Settings
from tests.support.jobs import FOREVER, log_of, pid_of, run, status_of
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]

FAILED = "sbatch: error: Batch job submission failed:"
POLICY = f"{FAILED} Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


def on_slurm(**settings):
    return SlurmScheduler(Settings(slurm=settings))


def asked_for(script):
    return re.findall(r"--(?:cpus-per-task|mem)=(\S+)", script)


@pytest.fixture
def reply(wrap, tmp_path):
    """Make sbatch fail with this text. These replies need accounting, a site's plug-in or an outage."""

    def install(text):
        (tmp_path / "reply").write_text(text + "\n")
        wrap("sbatch", f"cat {tmp_path}/reply >&2; exit 1")

    return install


def test_four_jobs_with_one_gpu_each_share_a_node_evenly(slurm, make_job):
    jobs = [make_job(FOREVER, gpus=1) for _ in range(4)]
    ids = [on_slurm(options="--nodelist=n1").submit(job, {}) for job in jobs]
    wait_until(lambda: {job.state for job in slurm.jobs()} == {"RUNNING"})
    assert {slurm.field(job_id, "tres-alloc").partition(",node")[0] for job_id in ids} == {"cpu=2,mem=8000M"}


@pytest.mark.parametrize(
    ("resources", "settings", "expected"),
    [
        ({"gpus": 4}, {}, ["8", "32000M"]),  # without the memory that is kept for the system
        ({"gpus": 1, "cpus": 6}, {}, ["6", "24000M"]),
        ({"gpus": 1, "memory": "1GiB"}, {}, ["2", "1024M"]),
        ({"gpus": 4}, {"options": "--gres=gpu:2"}, ["4", "16000M"]),
        ({"gpus": 1}, {"options": ["--cpus-per-gpu=1", "--mem-per-gpu=1G"]}, []),
        ({"gpus": 1}, {"options": "--exclusive"}, []),
        ({"gpus": 1}, {"request_memory": False}, ["2"]),
        ({"memory": "4GiB"}, {"request_memory": False}, []),
        ({}, {}, []),
    ],
)
def test_a_share_fills_in_only_what_is_not_given(make_job, resources, settings, expected):
    scheduler, job = on_slurm(**settings), make_job(**resources)
    assert asked_for(scheduler.script(job)) == expected
    assert scheduler.check(job) == []


@pytest.mark.parametrize(
    ("change", "undo", "expected"),
    [
        ("MaxMemPerCPU=1000", "MaxMemPerCPU=0", ["8", "8000M"]),
        ("MaxCPUsPerNode=4", "MaxCPUsPerNode=UNLIMITED", ["4", "32000M"]),
        ("JobDefaults=DefCpuPerGPU=1,DefMemPerGPU=100", "JobDefaults=", []),
    ],
)
def test_a_share_keeps_to_the_partitions_limits_and_defaults(slurm, make_job, change, undo, expected):
    with slurm.changed("PartitionName=short", change, undo):
        assert asked_for(on_slurm(partition="short").script(make_job(gpus=4))) == expected


@pytest.mark.parametrize(
    ("what", "change", "undo", "words"),
    [
        ("NodeName=n[1-2]", "State=DRAIN", "State=RESUME", "down or drained"),
        ("PartitionName=main", "State=DRAIN", "State=UP", "inactive or drain"),
        ("PartitionName=main", "State=DOWN", "State=UP", "main is down"),
    ],
)
def test_maintenance_is_only_a_warning(slurm, make_job, what, change, undo, words):
    with slurm.changed(what, change, undo):
        (problem,) = on_slurm().check(make_job(gpus=4))
    assert problem.warning and words in problem.message


def test_maintenance_does_not_hide_a_job_that_can_never_run(slurm, make_job):
    with slurm.changed("NodeName=n1", "State=DRAIN", "State=RESUME"):
        for job in (make_job(gpus=5), make_job(memory="1TiB"), make_job(nodes=3, launcher="torchrun")):
            assert [problem.warning for problem in on_slurm().check(job)] == [False]


def test_a_time_over_the_partitions_limit_is_found_before_it_pends_for_ever(make_job):
    scheduler, job = on_slurm(partition="short", time="1:00:00"), make_job()
    (problem,) = scheduler.check(job)
    assert not problem.warning and "allows 30 minutes" in problem.message
    scheduler.submit(job, {})
    assert wait_until(lambda: status_of(scheduler, job).reason == "PartitionTimeLimit")


def test_a_site_may_choose_the_partition_itself(slurm, make_job):
    with slurm.changed("PartitionName=cpu", "Default=YES", "Default=NO"):
        script = on_slurm().script(make_job(gpus=4))
        slurm.run("scontrol", "update", "PartitionName=short", "Default=YES")
        problems = on_slurm(time="1:00:00").check(make_job())
        slurm.run("scontrol", "update", "PartitionName=main", "Default=YES")
    assert asked_for(script) == ["8", "32000M"] and [problem.warning for problem in problems] == [True]


def test_a_site_that_takes_no_jobs_from_this_node_is_told_the_way_around(slurm, make_job):
    with slurm.changed("PartitionName=main", "AllocNodes=login", "AllocNodes=ALL"):
        (problem,) = on_slurm().check(make_job())
    assert "Access/permission denied" in problem.message and "worker: false" in problem.message


@pytest.mark.parametrize(
    ("text", "kind", "advice"),
    [
        (f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}", JobPostponed, "no more jobs"),
        (f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}", JobRefused, "slurm.account"),
        (f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}", JobRefused, "slurm.time"),
        (f"{FAILED} Invalid account or account/partition combination specified", JobRefused, "slurm.account"),
        (f"{FAILED} Time limit specification required, but not provided", JobRefused, "slurm.time"),
        (f"sbatch: error: Temporary quota over, contact us\n{FAILED} Unspecified error", JobRefused, "settings"),
        (f"sbatch: error: --mem is not allowed\n{FAILED} Unspecified error", JobRefused, "request_memory"),
        (f"{FAILED} Required partition not available (inactive or drain)", JobPostponed, "at present"),
        (f"{FAILED} Resource temporarily unavailable", JobPostponed, "at present"),
        (f"{FAILED} Socket timed out on send/recv operation", SchedulerUnavailable, "did not answer"),
        (f"{FAILED} Unable to contact slurm controller (connect failure)", SchedulerUnavailable, "did not answer"),
        ("Give --account and try again\nsbatch: error: cli_filter plugin terminated", JobRefused, "settings"),
        ("Request temporary disk with --tmp", SubmissionFailed, "did not accept"),
        ("Your project has expired. Please contact the help desk", SubmissionFailed, "did not accept"),
    ],
)
def test_each_reply_of_sbatch_has_its_meaning_and_keeps_its_words(make_job, reply, text, kind, advice):
    reply(text)
    with pytest.raises(kind) as raised:
        on_slurm().submit(make_job(), {})
    assert raised.type is kind
    assert " ".join(text.split()) in str(raised.value) and advice in str(raised.value)


def test_a_limit_is_a_full_queue_only_if_the_account_has_jobs(make_job, reply, wrap):
    on_slurm(account="lab", options="--hold").submit(make_job(), {})
    reply(f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}")
    wrap("sacctmgr", "echo default")
    with pytest.raises(JobPostponed):
        on_slurm(account="lab").submit(make_job(), {})
    assert [problem.warning for problem in on_slurm(account="lab").check(make_job())] == [True]
    (problem,) = on_slurm().check(make_job())
    assert not problem.warning and "slurm.account" in problem.message


def test_only_the_submitters_jobs_are_asked_for(make_job, wrap, tmp_path, monkeypatch):
    job = make_job()
    on_slurm(options="--hold").submit(job, {})
    wrap("squeue", f'echo "$@" >> {tmp_path}/queries; exec $real "$@"')
    monkeypatch.setattr(os, "getuid", lambda: 1)  # a colleague
    assert status_of(on_slurm(), job).state == "queued"
    assert " --user=root " in (tmp_path / "queries").read_text()


@pytest.mark.parametrize("settings", [{"options": "--clusters=far"}, {"options": "-M far"}, {}])
def test_a_job_on_another_cluster_is_followed_and_cancelled_there(slurm, far_cluster, make_job, monkeypatch, settings):
    if not settings:
        monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    scheduler, job = on_slurm(**settings), make_job(FOREVER, gpus=2)
    assert scheduler.hardware().gpus_per_node == 4
    job_id = scheduler.submit(job, {})
    pid_of(job)
    assert asked_for((job.folder / "job.sbatch").read_text()) == ["4", "16000M"]
    assert status_of(scheduler, job).state == "running"

    monkeypatch.delenv("SBATCH_CLUSTERS", raising=False)
    assert status_of(on_slurm(), job).state == "running"  # the folder knows its cluster
    on_slurm().cancel(job_id, job.folder)
    slurm.wait_until_idle()


@pytest.fixture
def far_cluster(wrap):
    """Makes the cluster answer only to `--clusters=far`, with the output that gives. The real option needs slurmdbd."""
    for name in ("squeue", "sinfo", "scontrol", "scancel"):
        header = "echo CLUSTER: far" if name in ("squeue", "sinfo") else ""
        lines = f"""
for word; do shift; if [ "$word" = --clusters=far ]; then far=1; else set -- "$@" "$word"; fi; done
[ -n "$far$SLURM_JOB_ID" ] || exit 0
{header}
exec $real "$@"
"""
        wrap(name, lines)
    lines = """
[ "$SBATCH_CLUSTERS" = far ] || grep -Eq '^#SBATCH (--clusters=|-M )far' "$2" || exit 1
echo "$(grep -v 'SBATCH.* *far$' "$2" | env -u SBATCH_CLUSTERS $real --parsable);far"
"""
    wrap("sbatch", lines)


@pytest.fixture
def image(tmp_path):
    """Stands in for `apptainer exec`: it keeps the environment, but has a PATH and an interpreter of its own."""
    (tmp_path / "image").mkdir()
    (tmp_path / "image/python3").write_text(f'#!/bin/sh\nIN_IMAGE=1 exec {sys.executable} "$@"\n')
    (tmp_path / "image/python3").chmod(0o755)
    return ["env", f"PATH={tmp_path}/image:/usr/bin:/bin"]


@pytest.mark.parametrize(("nodes", "srun"), [(1, False), (2, True)])
def test_each_rank_runs_with_the_containers_interpreter(make_job, image, nodes, srun):
    code = "import json, os; json.dump(dict(os.environ), open('env-' + os.environ['SLURMD_NODENAME'], 'w'))"
    launcher = "torchrun" if nodes > 1 else "python"
    job = make_job(command=(sys.executable, "-c", code), env={"NOTE": "a $b"}, nodes=nodes, launcher=launcher)
    scheduler = on_slurm(container=["srun", "--label", *image] if srun else image)
    assert run(scheduler, job).state == "succeeded", log_of(job)
    seen = [json.loads(path.read_text()) for path in job.cwd.glob("env-*")]
    assert [(env["IN_IMAGE"], env["NOTE"]) for env in seen] == [("1", "a $b")] * nodes
