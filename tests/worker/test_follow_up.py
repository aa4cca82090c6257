"""The chain of follow-up jobs, on a real cluster."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from onsave.ledger.ledger import Ledger
from onsave.worker import follow_up
from onsave.worker.follow_up import follow_up_this_job
from tests.support import runs
from tests.support.jobs import tiny_recipe
from tests.support.recipes import project  # noqa: F401
from tests.support.runs import REPO, probe
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def training(slurm, monkeypatch):
    """The id of a job that stands for training, as if the test ran inside it."""
    job_id = slurm.run("sbatch", "--parsable", "--hold", "--wrap=true").strip()
    monkeypatch.setenv("SLURM_JOB_ID", job_id)
    return job_id


def start_chain(rig, **keys):
    run = rig(hub_model_id=REPO, scheduler="slurm", **keys)
    run.save(1, last=True)
    return run, follow_up_this_job(run.ledger, run.settings)


def follow_ups(slurm, state):
    return [job.id for job in slurm.jobs() if "-after-" in job.name and job.state == state]


def only_waiting(slurm, reason):
    """Wait until no follow-up runs, and return the id of the only one that is pending."""

    def find():
        jobs = [job for job in slurm.jobs() if "-after-" in job.name and job.state not in ("COMPLETED", "CANCELLED")]
        return len(jobs) == 1 and jobs[0].state == "PENDING" and slurm.field(jobs[0].id, "Reason") == reason and jobs

    return wait_until(find, 600)[0].id


def seconds_until_start(slurm, job_id):
    return datetime.fromisoformat(slurm.field(job_id, "EligibleTime")).timestamp() - time.time()


@pytest.mark.usefixtures("project")
def test_one_command_gets_a_full_curve_through_an_hours_wait_and_a_preempted_benchmark(hub, slurm, cli):
    hang = "import os, time\nif os.environ['ONSAVE_STEP'] == '4' and not os.path.exists('once'): "
    benchmarks = [probe(before=hang + "open('once', 'w'); time.sleep(600)")]
    block = {"slurm": {"partition": "short"}, "launch": {"scheduler": "slurm", "gpus": 1}}
    keys = {"hub_model_id": REPO, "benchmarks": benchmarks, "onsave": block, "max_steps": 4, "fsdp": None}
    recipe = tiny_recipe("slurm", **keys, fsdp_config=None)
    hub.fail("commit", status=429, headers={"Retry-After": 3600})

    status, out, _ = cli("launch", "--config", recipe)
    assert status == 0 and "will do the rest" in out, out
    successor = only_waiting(slurm, "BeginTime")
    assert slurm.field(successor, "TimeLimit") == "30:00" and 2400 < seconds_until_start(slurm, successor) < 3610
    assert hub.count("commit") == 1

    hub.recover()  # the hour passes
    ledger = Ledger(Path("out"))
    for entry in ledger.read().in_state("pending"):
        ledger.write_upload(entry, replace(entry.upload, retry_at=0))
    slurm.run("scontrol", "update", f"JobId={successor}", "StartTime=now")
    wait_until(lambda: Path("once").exists() and runs.published("out")[2]["benchmarks"]["probe"]["state"] == "done")
    only_waiting(slurm, "Dependency")
    slurm.preempt(runs.published("out")[4]["benchmarks"]["probe"]["job_id"])
    slurm.wait_until_idle(600)

    jobs = [entry.jobs["probe"] for entry in ledger.read().saves]  # as recorded, without anybody running `sync`
    assert [(job.state, job.result.scores["step"], job.losses) for job in jobs] == [("done", 2, 0), ("done", 4, 1)]


def test_a_successor_finishes_an_upload_that_reached_the_time_limit(rig, hub, slurm, training):
    hub.fail("commit", freeze=True, drop="before")
    run, first = start_chain(rig)
    slurm.run("scancel", training)
    wait_until(lambda: hub.count("commit"))
    slurm.run("scontrol", "update", f"JobId={first.job_id}", "EndTime=now+1")
    wait_until(lambda: follow_ups(slurm, "TIMEOUT"))
    hub.recover()
    slurm.wait_until_idle()
    assert run.states() == [(1, "published")]


def test_cancelling_the_running_follow_up_ends_the_chain(rig, hub, slurm, training):
    hub.fail("commit", freeze=True)
    _, first = start_chain(rig)
    assert first.take_over()
    wait_until(lambda: hub.count("commit"))
    slurm.run("scancel", first.job_id, training)
    slurm.wait_until_idle()
    assert (len(follow_ups(slurm, "COMPLETED")), hub.count("commit")) == (1, 1)


def test_an_outage_is_tried_again_later_and_later_but_not_for_ever(rig, hub, slurm, training):
    hub.fail(status=503)
    run = rig(hub_model_id=REPO, drain_timeout=0)
    run.save(1)

    def next_job(*arguments):
        """Run a follow-up here. Returns its successor's arguments and delay."""
        subprocess.run([sys.executable, "-m", follow_up.__name__, run.out, *arguments])
        for job in (job for job in slurm.jobs() if "-after-" in job.name and job.state == "PENDING"):
            script = (run.ledger.root / "follow-ups" / job.name / "job.sbatch").read_text()
            spec = json.loads((run.ledger.root / "follow-ups" / job.name / "job.json").read_text())
            slurm.run("scancel", job.id)
            return spec["command"][-2:], round(int(script.partition("--begin=now+")[2].split()[0]) / 300) * 5
        return None

    (work, idle), minutes = next_job()
    assert (idle, minutes) == ("0", 5)
    assert next_job(work, idle) == ([work, "1"], 10)
    assert next_job(work, "47") is None


def test_the_chain_waits_for_a_score_card_and_best_branch_that_were_put_off(rig, hub, slurm, training, cli):
    run = rig(hub_model_id=REPO, benchmarks=[probe()], score_card=True, best_branch={"by": "probe/m"})
    run.save(1, last=True)
    run.score({1: 0.25})
    hub.fail(status=429, headers={"Retry-After": 3600})
    assert follow_up.main(run.out) == 0
    [successor] = follow_ups(slurm, "PENDING")
    assert "is not up to date: 429" in cli("status", run.out)[2]
    slurm.run("scancel", training)
    assert only_waiting(slurm, "BeginTime") == successor and 2400 < seconds_until_start(slurm, successor) < 3610

    hub.recover()
    slurm.run("scontrol", "update", f"JobId={successor}", "StartTime=now")
    slurm.wait_until_idle()
    assert b"0.25" in hub.read(REPO, "main")["README.md"]
    assert run.store.head("main-best").commit == run.entry(1).commit
    assert "up to date" not in cli("status", run.out)[2]


def test_the_follow_up_gets_no_hardware_from_variables_and_its_benchmarks_do(rig, hub, slurm, training, monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "20000")
    monkeypatch.setenv("SBATCH_PARTITION", "short")
    run, first = start_chain(rig, benchmarks=[probe()], slurm={"follow_up_partition": "cpu"})
    slurm.run("scancel", training)
    slurm.wait_until_idle()
    benchmark = run.entry(1).jobs["probe"]
    assert benchmark.state == "done"
    found = [slurm.field(job, name) for job in (first.job_id, benchmark.job_id) for name in ("Partition", "MinMemory")]
    assert found == ["cpu", "4G", "short", "20000M"]


def test_a_partition_that_refuses_the_follow_up_is_replaced_by_the_default_one(rig, hub, slurm, training):
    with slurm.changed("PartitionName=short", "AllocNodes=login", "AllocNodes=ALL"):
        run, first = start_chain(rig, slurm={"partition": "short"})
        assert slurm.field(first.job_id, "Partition") == "main"
        requeued = follow_up_this_job(run.ledger, run.settings)
        assert requeued.job_id == first.job_id and requeued.take_over()


def test_a_follow_up_that_was_released_is_not_taken_for_one_that_waits(rig, hub, slurm, training):
    run, first = start_chain(rig, slurm={"follow_up_options": "--begin=now+3600"})
    assert not first.take_over()  # Slurm's reason is BeginTime
    assert follow_up_this_job(run.ledger, run.settings).job_id != first.job_id


def test_training_does_not_leave_to_a_follow_up_that_has_crashed(rig, hub, slurm, training):
    assert not start_chain(rig, slurm={"setup": "exit 1"})[1].take_over()


@pytest.mark.parametrize(
    ("options", "words"), [("--time=1:00:00", "PartitionTimeLimit"), ("--hold", "JobHeldUser")], ids=["limit", "held"]
)
def test_training_does_not_leave_to_a_follow_up_that_would_pend_for_ever(rig, hub, slurm, training, options, words):
    run = rig(hub_model_id=REPO, slurm={"partition": "short", "follow_up_options": options})
    run.save(1)
    output = exit_from_training(run)
    assert words in output and "will do the rest" not in output
    assert run.states() == [(1, "published")] and not follow_ups(slurm, "PENDING")


def test_training_does_not_leave_while_the_follow_ups_nodes_are_drained(rig, hub, slurm, training):
    run = rig(hub_model_id=REPO, slurm={"follow_up_partition": "cpu"})
    run.save(1)
    with slurm.changed("NodeName=n3", "State=DRAIN", "State=RESUME"):
        output = exit_from_training(run)
    assert "down or drained" in output and "will do the rest" not in output
    assert run.states() == [(1, "published")] and follow_ups(slurm, "PENDING")


def exit_from_training(run):
    code = """
import pathlib, sys
from onsave.ledger.ledger import Ledger
from onsave.run.supervisor import WorkerSupervisor
from onsave.settings.parse import stored_settings
ledger = Ledger(pathlib.Path(sys.argv[1]))
WorkerSupervisor(ledger, stored_settings(ledger.read_run().settings), lambda: None).start()
"""
    return subprocess.check_output([sys.executable, "-c", code, run.out], stderr=subprocess.STDOUT, text=True)
