"""What only Slurm does, on a real cluster without accounting."""

import json
import subprocess
import time

import pytest

from onsave.jobs.folder import recorded_outcome
from onsave.jobs.job import JobRefused, SchedulerUnavailable
from onsave.jobs.schedulers import resolve_scheduler
from onsave.jobs.slurm import client
from onsave.jobs.slurm.scheduler import SlurmScheduler
from onsave.settings.run import Settings
from tests.support.jobs import (
    ALL_REDUCE,
    FOREVER,
    SPECIAL_ARGUMENTS,
    all_reduce_reports,
    finish,
    log_of,
    pid_of,
    run,
    status_of,
)
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]

# Stands in for training with save_on_preemption. It succeeds once `finish` exists.
PREEMPTIBLE = """
import os, signal, sys, time
def save(*_):
    open(os.environ["ONSAVE_PREEMPTED_FILE"], "w")
    os._exit(1)
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, save)
print("start", os.environ.get("SLURM_RESTART_COUNT", 0), flush=True)
while not os.path.exists("finish"):
    time.sleep(0.05)
"""


def on_slurm(**settings):
    return SlurmScheduler(Settings(slurm=settings))


IGNORES_SIGNALS = """
import os, time
print("start", count := os.environ.get("SLURM_RESTART_COUNT", "0"), flush=True)
time.sleep(600 if count == "0" else 0)
"""


def wait_for_start(job, count):
    wait_until(lambda: (job.folder / "log.txt").exists() and f"start {count}" in log_of(job))


def as_if_forgotten(job):
    """What a look-up says once squeue no longer lists the job, and if the job recorded no outcome."""
    (job.folder / "outcome.json").unlink(missing_ok=True)
    return on_slurm().look_up({"unknown-to-slurm": job.folder})["unknown-to-slurm"]


def test_auto_is_slurm_while_a_controller_answers(slurm, monkeypatch):
    assert resolve_scheduler("auto") == "slurm"
    assert resolve_scheduler("ray") == "ray"
    monkeypatch.setenv("SLURM_CONF", str(slurm.folder / "absent.conf"))
    assert resolve_scheduler("auto") == "local"
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert resolve_scheduler("auto") == "slurm"


def test_settings_and_resources_reach_the_job(make_job, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "main")
    code = """
import json, os
from onsave.jobs.schedulers import current_allocation
allocation = current_allocation()
json.dump([dict(os.environ), allocation.scheduler, allocation.job_id, allocation.end_time()], open("report", "w"))
"""
    job = make_job(code, gpus=2, cpus=3)
    scheduler = on_slurm(partition="urgent", time="2:00:00", setup=["export FROM_SET_UP=$(echo yes)"])
    status = run(scheduler, job)
    env, name, job_id, end = json.loads((job.cwd / "report").read_text())
    names = ("SLURM_JOB_PARTITION", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK", "FROM_SET_UP")
    assert [env[name] for name in names] == ["urgent", "0,1", "3", "yes"]
    assert (name, job_id) == ("slurm", status.job_id)
    assert end == pytest.approx(time.time() + 7200, abs=600)
    assert scheduler.hardware().gpus_per_node == on_slurm().hardware().gpus_per_node == 4


def test_a_failed_sinfo_does_not_mean_no_gpus(slurm, wrap):
    wrap("sinfo", "echo Socket timed out >&2; exit 1")
    with pytest.raises(SchedulerUnavailable, match="gpus_per_node"):
        on_slurm().hardware()


def test_a_person_can_run_the_script_again(make_job):
    job = make_job("open('input')")
    assert run(on_slurm(), job).state == "failed"
    (job.cwd / "input").touch()
    again = subprocess.check_output(["sbatch", "--parsable", job.folder / "job.sbatch"], text=True).strip()
    wait_until(lambda: (outcome := recorded_outcome(job.folder)) and outcome.state == "succeeded")
    assert recorded_outcome(job.folder).job_id == as_if_forgotten(job).job_id == again


def test_a_failed_set_up_line_fails_the_job(make_job):
    job = make_job("open('ran', 'w')")
    status = run(on_slurm(setup=["true", "no-such-module"]), job)
    assert (status.state, status.reason) == ("failed", "a line of slurm.setup ended the job with exit status 127")
    assert not (job.cwd / "ran").exists()


def test_a_bad_partition_is_refused_permanently(make_job):
    scheduler = on_slurm(partition="nowhere")
    assert "invalid partition" in scheduler.check(make_job())[0].message
    with pytest.raises(JobRefused, match="nowhere"):
        scheduler.submit(make_job(), {})


def test_an_sbatch_that_timed_out_yet_ran_is_found_by_name(slurm, make_job, wrap):
    wrap("sbatch", '$real "$@" >/dev/null; exec sleep 600')
    job = make_job()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SchedulerUnavailable, match="timed out"):
        patch.setattr(client, "TIMEOUT", 3)
        on_slurm(options="--hold").submit(job, {})
    status = wait_until(lambda: status_of(on_slurm(), job))
    assert (status.job_id, status.state, status.reason) == (slurm.jobs()[0].id, "queued", "JobHeldUser")


def test_one_query_answers_for_all_jobs_and_none_is_needed_for_ended_ones(make_job, wrap, tmp_path, monkeypatch):
    done, held = make_job(), [make_job() for _ in range(3)]
    run(on_slurm(), done)
    for job in held:
        on_slurm(options="--hold").submit(job, {})
    monkeypatch.setenv("SQUEUE_PARTITION", "cpu")
    wrap("squeue", f'echo >> {tmp_path}/queries; exec $real "$@"')

    assert on_slurm().look_up({}) == {}
    assert status_of(on_slurm(), done).state == "succeeded"
    found = on_slurm().look_up({job.name: job.folder for job in held})

    assert [status.state for status in found.values()] == ["queued"] * 3
    assert (tmp_path / "queries").read_text() == "\n"


def test_with_the_controller_down_nothing_is_known_and_nothing_is_lost(slurm, make_job, monkeypatch):
    job = make_job()
    on_slurm(options="--hold").submit(job, {})
    slurm.stop_controller()
    assert resolve_scheduler("auto") == "local"
    with pytest.raises(SchedulerUnavailable):
        on_slurm().submit(make_job(), {})
    with monkeypatch.context() as patch:
        patch.setattr(client, "TIMEOUT", 0.5)
        assert [problem.warning for problem in on_slurm().check(job)] == [True]
        with pytest.raises(SchedulerUnavailable):
            status_of(on_slurm(), job)
    slurm.start_controller()
    assert status_of(on_slurm(), job).state == "queued"
    assert as_if_forgotten(job).state == "lost"


def test_scancel_is_known_as_such_even_after_slurm_has_forgotten(slurm, make_job):
    job = make_job(FOREVER)
    job_id = on_slurm().submit(job, {})
    pid_of(job)
    slurm.run("scancel", job_id)
    slurm.wait_until_idle()
    assert recorded_outcome(job.folder).state == as_if_forgotten(job).state == "cancelled"


def test_a_job_on_a_failed_node_is_lost(slurm, make_job):
    job = make_job(FOREVER)
    on_slurm(options="--nodelist=n2").submit(job, {})
    pid_of(job)
    try:
        slurm.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
        assert finish(on_slurm(), job).state == "lost"
    finally:
        slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME", check=False)  # it may be back by itself
        wait_until(lambda: slurm.run("sinfo", "-h", "-p", "main", "-o", "%D %t").strip() == "2 idle")


@pytest.mark.parametrize(
    ("line", "state", "reason"),
    [
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "failed", "time limit"),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "lost", "preempted"),
        ("Detected 1 oom-kill event(s) in StepId=7.batch.", "failed", "out of memory"),
        ("*** JOB 77 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "lost", "without an exit status"),
    ],
)
def test_the_log_tells_why_a_forgotten_job_ended(make_job, line, state, reason):
    job = make_job()
    job.folder.mkdir(parents=True)
    (job.folder / "accepted.json").write_text('{"format": 1, "job_id": "7"}')
    (job.folder / "log.txt").write_text(f"output\nslurmstepd-n1: error: {line}\n")
    status = status_of(on_slurm(), job)
    assert status.state == state and reason in status.reason
    assert recorded_outcome(job.folder) == status


def test_a_job_over_its_memory_fails_for_that_reason(make_job):
    job = make_job(f"held = b'x' * 2**28; {FOREVER}", memory="100MiB")
    status = run(on_slurm(options="--acctg-freq=task=1"), job)
    assert status.state == "failed" and "out of memory" in status.reason


def test_a_preempted_job_on_two_nodes_is_lost(slurm, make_job):
    job = make_job(FOREVER, nodes=2, launcher="torchrun")
    job_id = on_slurm().submit(job, {})
    pid_of(job)
    slurm.preempt(job_id)
    status = finish(on_slurm(), job)
    assert (status.state, status.reason) == ("lost", "it was preempted")


def test_a_job_starts_after_any_of_those_it_waits_for(slurm, make_job):
    ids = [on_slurm(options="--hold").submit(make_job(), {}) for _ in range(2)]
    job = make_job(after=tuple(ids))
    on_slurm().submit(job, {})
    assert status_of(on_slurm(), job).state == "queued"
    slurm.run("scancel", ids[1])
    assert finish(on_slurm(), job).state == "succeeded"


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_ranks_reduce_across_two_nodes(make_job, launcher):
    job = make_job(command=("python", ALL_REDUCE, *SPECIAL_ARGUMENTS), launcher=launcher, nodes=2, gpus=1)
    assert run(on_slurm(), job).state == "succeeded", log_of(job)
    assert [report["env"]["SLURMD_NODENAME"] for report in all_reduce_reports(job.cwd)] == ["n1", "n2"]


def test_requeues_are_bounded_and_append_to_the_log(slurm, make_job):
    job = make_job(PREEMPTIBLE, requeues=1)
    job_id = on_slurm().submit(job, {})
    wait_for_start(job, 0)
    slurm.run("scancel", "--batch", "--signal=USR1", job_id)  # as Slurm does before the time limit
    slurm.release_requeued(job_id)
    wait_for_start(job, 1)
    slurm.run("scancel", "--signal=TERM", job_id)  # as it does at a preemption with grace time

    status = finish(on_slurm(), job)

    assert (status.state, status.exit_status) == ("failed", 75)
    assert "used all its requeues" in status.reason
    assert "start 0" in log_of(job)


def test_a_job_that_reaches_its_time_limit_without_saving_is_requeued(slurm, make_job):
    job = make_job(IGNORES_SIGNALS, requeues=1)
    job_id = on_slurm().submit(job, {})
    wait_for_start(job, 0)
    slurm.run("scontrol", "update", f"jobid={job_id}", "endtime=now+1")
    slurm.release_requeued(job_id)
    assert finish(on_slurm(), job).state == "succeeded"
    assert "DUE TO TIME LIMIT" in log_of(job) and "start 1" in log_of(job)


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: os._exit(0)"], ids=["dies", "exits with 0"])
def test_a_job_that_is_preempted_without_saving_is_requeued(slurm, make_job, handler):
    job = make_job(f"import signal; signal.signal(signal.SIGTERM, {handler}){IGNORES_SIGNALS}", requeues=1)
    job_id = on_slurm().submit(job, {})
    wait_for_start(job, 0)
    slurm.preempt(job_id)
    slurm.release_requeued(job_id)
    assert finish(on_slurm(), job).state == "succeeded" and "start 1" in log_of(job)


def test_a_job_that_slurm_requeues_itself_goes_on(slurm, make_job):
    job = make_job(PREEMPTIBLE, requeues=1)
    job_id = on_slurm().submit(job, {})
    wait_for_start(job, 0)
    slurm.run("scontrol", "requeue", job_id)
    slurm.release_requeued(job_id)
    assert not status_of(on_slurm(), job).ended
    (job.cwd / "finish").touch()
    assert finish(on_slurm(), job).state == "succeeded"


def test_a_cancelled_job_saves_but_does_not_come_back(slurm, make_job):
    job = make_job(PREEMPTIBLE, requeues=1)
    job_id = on_slurm().submit(job, {})
    wait_for_start(job, 0)
    slurm.run("scancel", job_id)
    assert finish(on_slurm(), job).state == "cancelled"
    slurm.wait_until_idle()
    assert "start 1" not in log_of(job)
    assert list(job.folder.glob("preempted-*")), log_of(job)
