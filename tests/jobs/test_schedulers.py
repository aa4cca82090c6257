"""What every scheduler promises."""

import json
import sys

import pytest

from onsave.base.files import files_in
from onsave.jobs.job import JobRefused
from onsave.jobs.outcome import recorded_outcome
from onsave.jobs.schedulers import open_scheduler
from onsave.settings.run import Settings
from tests.support.slurm_jobs import FOREVER, finish, log_of, pid_of, run, status_of
from tests.support.waiting import gone, wait_until

pytestmark = pytest.mark.slow

PROMPT = "Say \"hi\" & 'bye'\n#SBATCH --partition=none\n$(touch hacked) `touch hacked` é\\"
REPORT = """
import json, os, sys
json.dump({"env": dict(os.environ), "argv": sys.argv[1:], "prefix": sys.prefix}, open("report.json", "w"))
print("to stdout"); print("to stderr", file=sys.stderr)
"""


@pytest.fixture(params=["local", "slurm", "ray"])
def settings(request):
    if request.param != "local":
        request.getfixturevalue(request.param)
    return Settings(scheduler=request.param, local={"max_jobs": 4, "gpus": "5,6"})


@pytest.fixture
def scheduler(settings):
    return open_scheduler(settings)


def test_a_job_gets_its_text_unchanged_and_nothing_of_the_submitter(scheduler, make_job, monkeypatch):
    leaks = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_PORT": "1", "SLURM_NTASKS": "64", "CUDA_VISIBLE_DEVICES": "7"}
    for name, value in {**leaks, "PATH": "/usr/bin:/bin"}.items():
        monkeypatch.setenv(name, value)
    job = make_job(REPORT, "a; $b", "", env={"ONSAVE_SYSTEM_PROMPT": PROMPT})
    (job.cwd / "secrets.py").write_text("raise SystemExit('shadows the standard library')")

    assert run(scheduler, job).state == "succeeded", log_of(job)

    report = json.loads((job.cwd / "report.json").read_text())
    assert report["env"]["ONSAVE_SYSTEM_PROMPT"] == PROMPT
    assert report["argv"] == ["a; $b", ""]
    assert report["prefix"] == sys.prefix
    assert not leaks.items() & report["env"].items()
    assert not (job.cwd / "hacked").exists()
    assert "to stdout" in log_of(job) and "to stderr" in log_of(job)
    assert recorded_outcome(job.folder).exit_status == 0


def test_a_secret_is_stored_nowhere(scheduler, settings, make_job):
    job = make_job(REPORT)
    run(scheduler, job, {"HF_TOKEN": "planted-token"})
    assert not [name for name, path in files_in(job.folder).items() if b"planted-token" in path.read_bytes()]
    seen = json.loads((job.cwd / "report.json").read_text())["env"].get("HF_TOKEN")
    assert seen == (None if settings.scheduler == "ray" else "planted-token")


def test_failures_come_back_with_their_reason(scheduler, make_job):
    failing, absent, unsubmitted = make_job("raise SystemExit(7)"), make_job(command=("no-such-program",)), make_job()
    ids = [scheduler.submit(job, {}) for job in (failing, absent)]

    statuses = [finish(scheduler, job) for job in (failing, absent)]

    assert [(status.state, status.exit_status) for status in statuses] == [("failed", 7), ("failed", 127)]
    assert [status.job_id for status in statuses] == ids
    assert 'could not start "no-such-program"' in log_of(absent)
    assert status_of(scheduler, unsubmitted) is None


def test_a_later_process_finds_a_job_and_cancels_it(scheduler, settings, make_job):
    job = make_job(FOREVER)
    job_id = scheduler.submit(job, {})
    pid = pid_of(job)
    later = open_scheduler(settings)
    assert (status_of(later, job).job_id, status_of(later, job).state) == (job_id, "running")

    later.cancel(job_id, job.folder)

    wait_until(lambda: gone(pid))
    assert finish(later, job).state == "cancelled"
    later.cancel(job_id, job.folder)  # twice does no harm


def test_a_job_that_can_never_run_is_refused(scheduler, make_job):
    job = make_job(gpus=99)
    assert [problem.warning for problem in scheduler.check(job)] == [False]
    assert scheduler.check(make_job()) == []
    assert not job.folder.parent.exists()
    with pytest.raises(JobRefused):
        scheduler.submit(job, {})
