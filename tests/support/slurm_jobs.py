"""Following the jobs of any scheduler."""

from tests.support.slurm import wait_until

# Python code for a job that runs until it is ended, and shows when it has begun.
FOREVER = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"


def status_of(scheduler, job):
    return scheduler.look_up({job.name: job.folder}).get(job.name)


def finish(scheduler, job):
    return wait_until(lambda: (status := status_of(scheduler, job)).ended and status)


def run(scheduler, job, secrets=None):
    assert scheduler.submit(job, secrets or {})
    return finish(scheduler, job)


def log_of(job):
    return (job.folder / "log.txt").read_text()


def pid_of(job):
    """Wait for a `FOREVER` job to begin."""
    path = job.cwd / "pid"
    return int(wait_until(lambda: path.exists() and path.read_text()))
