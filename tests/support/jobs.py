"""Jobs to run on any scheduler, and ways to follow them."""

import json
from pathlib import Path

import yaml

from tests.support.recipes import BASE, ROOT
from tests.support.waiting import wait_until

ALL_REDUCE = str(ROOT / "tests/jobs/all_reduce.py")
SPECIAL_ARGUMENTS = [
    "a; $b",
    "$$ ${local_rank}",
    ":",
    "--mca",
    "--no",
    "",
    'it\'s "é"\n',
]  # each is changed by at least one launcher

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


def all_reduce_reports(folder, world=2):
    """The reports of `ALL_REDUCE`, after checking the sum and the arguments."""
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]
    assert [report["sum"] for report in reports] == [world * (world + 1) // 2] * world
    assert all(report["argv"] == SPECIAL_ARGUMENTS for report in reports)
    return reports


def tiny_recipe(name, **keys):
    """Write a shipped recipe, with the model and data of the `project` fixture, for six steps on CPUs."""
    shipped = yaml.safe_load((ROOT / "recipes" / f"{name}.yaml").read_text())
    tiny = {key: value for key, value in BASE.items() if key != "callbacks"} | {"max_steps": 6}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(shipped | tiny | keys))
    return f"{name}.yaml"
