import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import psutil
import pytest

from onsave.trackers.delivery import deliver
from onsave.trackers.tracker import Scores
from tests.support import trackers
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow


@contextmanager
def tensorboard(folder, *options):
    """A real TensorBoard, and a function that waits until it shows a curve."""
    port = free_port()
    address = ["--host=127.0.0.1", f"--port={port}", "--reload_interval=1"]
    server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", f"--logdir={folder}", *address, *options])

    def wait_for(expected):
        url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=benchmarks&tag=benchmarks/dates/acc"
        shown, deadline = None, time.monotonic() + 90
        while shown != expected and time.monotonic() < deadline:
            time.sleep(0.1)
            with suppress(OSError), urlopen(url) as reply:
                shown = [(step, value) for _, step, value in json.load(reply)]
        assert shown == expected

    try:
        yield wait_for
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            process.kill()
        server.wait()


@pytest.mark.parametrize("loader", ["--load_fast=true", "--load_fast=false"])
def test_a_running_tensorboard_keeps_step_4_when_step_2_arrives(tmp_path, loader):
    trackers.offline(tmp_path)
    where = {"folder": str(tmp_path)}
    deliver("tensorboard", where, [Scores(4, "dates", {"acc": 0.75})])
    with tensorboard(tmp_path, loader) as wait_for:
        wait_for([(4, 0.75)])
        deliver("tensorboard", where, [Scores(2, "dates", {"acc": 0.25})])
        wait_for([(2, 0.25), (4, 0.75)])


def test_a_step_trained_again_shows_only_its_new_scores(tmp_path):
    trackers.offline(tmp_path)
    where = {"folder": str(tmp_path)}
    deliver("tensorboard", where, [Scores(2, "a", {"acc": 0.25, "old": 1}), Scores(2, "b", {"acc": 1})])
    deliver("tensorboard", where, [Scores(2, "a", {"acc": 0.5})])
    curves = trackers.tensorboard_curves(tmp_path / "benchmarks")
    assert curves == {"benchmarks/a/acc": [(2, 0.5)], "benchmarks/b/acc": [(2, 1)]}
