"""A private Ray cluster with fake GPUs, in a network namespace that has nothing but loopback.

Left to its defaults, Ray contacts outside and cloud-metadata addresses.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.support.needs import missing
from tests.support.recipes import ROOT
from tests.support.slurm import PATH
from tests.support.waiting import wait_until

NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}
_CLONE_NEWNET = 0x40000000


class Cluster:
    """A head with 2 CPUs, a node with 8 CPUs and 4 GPUs, and one with 3 CPUs and 4 GPUs."""

    def __init__(self, home):
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {**NO_TELEMETRY, "HOME": str(home), "RAY_TMPDIR": str(home), "RAY_AUTH_MODE": "token"}
        self._log = home / "cluster.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                ["unshare", "--net", sys.executable, "-m", "tests.support.ray_nodes"],
                env={**os.environ, **self.env, "PATH": PATH, "HF_HOME": str(home), "HF_UPDATE_DOWNLOAD_COUNTS": "0"},
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self):
        ready = Path(self.env["HOME"], "ready.json")
        wait_until(lambda: ready.exists() or self.process.poll() is not None, timeout=400)
        assert ready.exists(), self._log.read_text()
        self.address, self.dashboard = json.loads(ready.read_text())
        self.env |= {"RAY_ADDRESS": self.address, "RAY_API_SERVER_ADDRESS": self.dashboard}

    def placement_groups(self):
        """Those that hold or await resources."""
        from ray.util.state import list_placement_groups

        return [group for group in list_placement_groups(self.dashboard) if group.state != "REMOVED"]

    def stop(self):
        descendants = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        self.process.communicate(timeout=120)
        for survivor in psutil.wait_procs(descendants, timeout=2)[1]:
            survivor.kill()


def _enter_namespace(handle):
    if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


@pytest.fixture(scope="module")
def ray_cluster():
    if not find_spec("ray"):
        missing("needs Ray: pip install 'onsave[ray]'")
    tools = all(shutil.which(name, path=PATH) for name in ("unshare", "ip"))
    if not tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        missing("Ray is only started in a network namespace of its own, which needs root, unshare and ip")
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:  # short, since it holds sockets
        cluster = Cluster(Path(home))
        try:
            cluster.wait_until_ready()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def ray(ray_cluster, monkeypatch):
    """Moves the test, and what it starts, into the cluster's namespace. Ask for it before any other server."""
    for name, value in ray_cluster.env.items():
        monkeypatch.setenv(name, value)
    from ray._private.authentication_test_utils import reset_auth_token_state

    reset_auth_token_state()  # this process may remember the token of an earlier cluster
    ours, theirs = Path("/proc/thread-self/ns/net"), Path(f"/proc/{ray_cluster.process.pid}/ns/net")
    with ours.open() as outside, theirs.open() as inside:
        _enter_namespace(inside)
        try:
            yield ray_cluster
        finally:
            _enter_namespace(outside)
