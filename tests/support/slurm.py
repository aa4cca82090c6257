"""A private Slurm cluster on loopback: two nodes with eight CPUs and four fake GPUs each."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support.needs import missing
from tests.support.ranks import free_port
from tests.support.waiting import wait_until

PATH = os.environ["PATH"] + ":/usr/sbin"
NODES = ("n1", "n2")
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=5
MinJobAge=86400
KillWait=5
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=16000 Gres=gpu:4
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=n[1-2] Default=YES MaxTime=INFINITE State=UP
PartitionName=cpu Nodes=n[1-2] MaxTime=INFINITE State=UP
"""


@dataclass(frozen=True)
class SlurmJob:
    id: str
    state: str
    name: str


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "slurm.conf"
        self._env = {"PATH": PATH, "SLURM_CONF": str(self.config)}
        self._daemons = {}
        self._earlier = set()

    def run(self, *command, check=True):
        """The output of one of Slurm's commands."""
        done = subprocess.run(list(map(str, command)), env=self._env, capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def jobs(self):
        """Every job that this test has submitted, finished or not, oldest first."""
        lines = self.run("squeue", "--noheader", "--states=all", "--sort=i", "--format=%i %T %j").splitlines()
        jobs = [SlurmJob(*line.split(" ", 2)) for line in lines]
        return [job for job in jobs if job.id not in self._earlier]

    def job_names(self):
        return [job.name for job in self.jobs()]

    def wait_until_idle(self, timeout=180):
        wait_until(lambda: not self.run("squeue", "--noheader"), timeout)

    def release_requeued(self, job_id):
        """Wait until the job is back in the queue, and shorten the delay that Slurm adds before it starts again."""
        wait_until(lambda: self.run("squeue", "--noheader", f"--jobs={job_id}", "--format=%T").strip() == "PENDING")
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+1")

    def stop_controller(self):
        self._stop("slurmctld")

    def start_controller(self):
        """The controller comes back with the jobs that it had."""
        if "slurmctld" not in self._daemons:
            self._start("slurmctld", "slurmctld", "-D")
            wait_until(lambda: "UP" in self.run("scontrol", "ping", check=False))

    def start(self):
        for name in ("state", "dev", *NODES):
            (self.folder / name).mkdir()
        for index in range(4):  # with plain files, Slurm leaves CUDA_VISIBLE_DEVICES unset
            (self.folder / f"dev/gpu{index}").symlink_to("/dev/null")
        (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/dev/gpu[0-3]\n")
        self.config.write_text(CONFIG.format(folder=self.folder, ports=[free_port() for _ in range(3)]))
        self._start_munge()
        self.start_controller()
        for node in NODES:
            self._start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: self.run("sinfo", "-h", "-p", "main", "-o", "%D %t", check=False).strip() == "2 idle")

    def reset(self):
        """End what a test left behind, and hide its jobs from the next."""
        self.start_controller()
        self.run("scancel", "--user=root")
        self.wait_until_idle()
        self._earlier |= {job.id for job in self.jobs()}

    def stop(self):
        for name in reversed(list(self._daemons)):
            self._stop(name)

    def _start_munge(self):
        self.folder.chmod(0o755)
        key = self.folder / "munge.key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self.folder}/munge.{suffix}" for option, suffix in files.items()]
        self._start("munged", "munged", "--foreground", "--origin=127.0.0.1", *options)
        wait_until((self.folder / "munge.sock").exists)

    def _start(self, name, *command):
        with (self.folder / f"{name}.out").open("a") as log:
            self._daemons[name] = psutil.Popen(command, env=self._env, stdout=log, stderr=log, cwd=self.folder)

    def _stop(self, name):
        daemon = self._daemons.pop(name)
        with suppress(psutil.NoSuchProcess):
            daemon.terminate()
            daemon.resume()  # a test may have frozen it
            if psutil.wait_procs([daemon], timeout=30)[1]:
                daemon.kill()


@pytest.fixture(scope="session")
def slurm_cluster():
    absent = [name for name in ("sbatch", "slurmctld", "slurmd", "munged") if not shutil.which(name, path=PATH)]
    if absent:
        missing(f"needs Debian's slurmctld, slurmd, slurm-client and munge: {absent[0]} is not installed")
    if os.geteuid() != 0:
        missing("the private Slurm cluster needs root")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:  # short, since it holds sockets
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    """The cluster, with no job on it, as the one that Slurm's commands talk to."""
    monkeypatch.setenv("SLURM_CONF", str(slurm_cluster.config))
    yield slurm_cluster
    slurm_cluster.reset()
