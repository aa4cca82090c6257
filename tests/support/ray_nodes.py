"""Keeps the nodes of `tests.support.ray` running until its input ends."""

import json
import os
import subprocess
import sys
from pathlib import Path

from onsave.base.files import write_text

LOW_OVERHEAD = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


def main():
    routes = subprocess.run(["ip", "route"], capture_output=True, check=True).stdout
    assert not routes, "this must run in a network namespace of its own"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(LOW_OVERHEAD)
    os.chdir(Path.home())
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=2, include_dashboard=True, node_ip_address="127.0.0.1")
    for cpus in (8, 3):
        cluster.add_node(num_cpus=cpus, num_gpus=4, node_ip_address="127.0.0.1")
    write_text(Path.home() / "ready.json", json.dumps([cluster.address, f"http://{cluster.webui_url}"]))
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    main()
