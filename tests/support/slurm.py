"""A private Slurm cluster on loopback, as strict as a real site: it enforces memory and time limits, and preempts.

n1 and n2 have eight CPUs and four fake GPUs each. n3 has no GPU, and is the partition `cpu`.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from onsave.jobs.slurm.scheduler import POLL_VARIABLE
from tests.support.needs import missing
from tests.support.ranks import free_port
from tests.support.waiting import wait_until

PATH = os.environ["PATH"] + ":/usr/sbin"
NODES = ("n1", "n2", "n3")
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
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=2000
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=5
MinJobAge=86400
KillWait=5
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=33000 MemSpecLimit=1000
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} Gres=gpu:4
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} Gres=gpu:4
NodeName=n3 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[3]}
PartitionName=DEFAULT Nodes=n[1-2] MaxTime=2-0 GraceTime=120 State=UP
PartitionName=main Default=YES
PartitionName=short MaxTime=30 GraceTime=0
PartitionName=urgent PriorityTier=2
PartitionName=cpu Nodes=n3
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

    def field(self, job_id, name):
        """A field of a job, by its name in `squeue --Format`."""
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={name}:200").strip()

    def preempt(self, job_id):
        """Submit an urgent job that needs this job's nodes. Returns its id once Slurm has begun the preemption."""
        nodes = f"--nodelist={self.field(job_id, 'NodeList')}"
        options = ("--parsable", "--partition=urgent", nodes, "--mem=32000", "--output=/dev/null")
        urgent = self.run("sbatch", *options, "--wrap=true").strip()
        wait_until(lambda: self.field(job_id, "PreemptTime") not in ("N/A", "None"))
        return urgent

    @contextmanager
    def changed(self, what, change, undo):
        """`with slurm.changed("NodeName=n1", "State=DRAIN", "State=RESUME")`"""
        reason = ["Reason=test"] if what.startswith("Node") else []
        self.run("scontrol", "update", what, change, *reason)
        try:
            yield
        finally:
            self.run("scontrol", "update", what, undo)
            if undo == "State=RESUME":  # until it has answered the controller again, a node counts as not responding
                wait_until(lambda: "NOT_RESPONDING" not in self.run("scontrol", "show", "nodes"), 120)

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
        (self.folder / "gres.conf").write_text(f"NodeName=n[1-2] Name=gpu File={self.folder}/dev/gpu[0-3]\n")
        self.config.write_text(CONFIG.format(folder=self.folder, ports=[free_port() for _ in range(4)]))
        self._start_munge()
        self.start_controller()
        for node in NODES:
            self._start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%D %t", check=False).strip() == "3 idle")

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
    monkeypatch.setenv(POLL_VARIABLE, "0")
    yield slurm_cluster
    slurm_cluster.reset()


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    """`wrap("sbatch", lines)` puts a script in front of a command. `$real` is the command."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def install(name, lines):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nreal={shutil.which(name)}\n{lines}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install
