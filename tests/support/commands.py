"""Fixtures for commands that submit jobs. They run in this process, and their jobs go to a `Queue`."""

import pytest
import yaml

from onsave.checks import preflight  # noqa: F401  (it must import the real open_scheduler)
from onsave.jobs import schedulers
from onsave.scoring import backfill
from onsave.worker import reconcile
from tests.support.rig import Queue


@pytest.fixture
def queue(monkeypatch):
    queue = Queue()
    queue.script = lambda job: job.name
    for module in (schedulers, backfill, reconcile):
        monkeypatch.setattr(module, "open_scheduler", lambda settings: queue)
    return queue


@pytest.fixture
def recipe(tmp_path):
    """Write a recipe: `recipe(*benchmarks, top={...}, **keys_of_the_onsave_block)`."""

    def write(*benchmarks, top=None, **block):
        keys = {"benchmarks": list(benchmarks)} if benchmarks else {}
        (path := tmp_path / "bench.yaml").write_text(yaml.safe_dump({**keys, **(top or {}), "onsave": block}))
        return path

    return write
