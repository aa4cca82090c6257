"""vLLM's real engine on the CPU. It runs only in a network namespace that has nothing but loopback."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle

from tests.support.needs import missing
from tests.support.recipes import ROOT

PYTHON = ROOT / ".venv-vllm-cpu/bin/python"
SIZES = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.2}  # its attention needs such heads
_ENV = {
    "ONSAVE_VLLM_PYTHON": str(PYTHON),
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
_ON_LOOPBACK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
_CALL = "import pickle, sys; function, arguments = pickle.load(sys.stdin.buffer); function(*arguments)"


def with_vllm(function, *arguments):
    """Call a function in a process of its own in that namespace, where `backend: vllm` is the real engine."""
    if not PYTHON.exists():
        missing("needs vLLM for CPUs: make test-scoring")
    if not shutil.which("unshare") or subprocess.run([*_ON_LOOPBACK, "true"], capture_output=True).returncode:
        missing("needs the right to make a network namespace, and the command ip")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    env = {**os.environ, **_ENV, "PYTHONPATH": path, "VLLM_CACHE_ROOT": str(Path("vllm-cache").absolute())}
    given = cloudpickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
    command = [*_ON_LOOPBACK, sys.executable, "-c", _CALL]
    done = subprocess.run(command, input=given, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-6000:]
