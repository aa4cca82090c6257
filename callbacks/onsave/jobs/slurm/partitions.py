"""The partitions that a job may go to: their limits, their nodes, and the share of a node that goes with a GPU."""

import math
import re
from dataclasses import dataclass

from pydantic import ByteSize

from onsave.jobs.slurm.client import run_slurm
from onsave.jobs.slurm.options import cluster_flags, requested
from onsave.jobs.slurm.script import count_gpus
from onsave.settings.jobs import Resources, SlurmSettings
from onsave.settings.types import parse_duration

_MIB = 2**20
_OUT_OF_SERVICE = re.compile("DOWN|DRAIN|FAIL|MAINT|REBOOT|NOT_RESPONDING|UNKNOWN")
# With one of these, the user has said how many CPUs, or how much memory, a job gets.
_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "exclusive")
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")

Fields = dict[str, str]


@dataclass(frozen=True)
class NodeResources:
    """The resources of a node that jobs can use: all except the cores and memory reserved for the system."""

    gpus: int
    cpus: int
    threads_per_core: int
    memory: int  # MiB
    in_service: bool

    def fits(self, resources: Resources) -> bool:
        memory = (resources.memory or 0) / _MIB
        return resources.gpus <= self.gpus and (resources.cpus or 1) <= self.cpus and memory <= self.memory


@dataclass(frozen=True)
class Partition:
    name: str
    is_up: bool
    time_limit: float  # seconds
    nodes: list[NodeResources]
    fields: Fields  # all that scontrol shows for the partition
    config: Fields  # the same for its cluster

    @property
    def is_default(self) -> bool:
        return self.fields.get("Default") == "YES"

    def cpus_for(self, gpus: int) -> list[int]:
        """The CPUs that go with these GPUs, on each node that has them. Empty if the site has its own default."""
        if self._has_default("DefCpuPerGPU"):
            return []
        usable = [(node, min(node.cpus, self._limit("MaxCPUsPerNode"))) for node in self.nodes if node.gpus >= gpus]
        # Whole cores, because Slurm would round up, and the node's last GPU would have no core left.
        return [int(cpus * gpus / node.gpus / node.threads_per_core) * node.threads_per_core for node, cpus in usable]

    def memory_for(self, gpus: int, cpus: int) -> list[int]:
        """The MiB that go with these GPUs, on each node. A job with a larger share of the CPUs gets that share."""
        if self._has_default("DefMemPerGPU") or "MEMORY" not in self.config.get("SelectTypeParameters", ""):
            return []
        limit = min(self._limit("MaxMemPerNode"), self._limit("MaxMemPerCPU") * (cpus or math.inf))
        nodes = [node for node in self.nodes if node.gpus >= gpus and node.cpus >= cpus]
        return [int(min(limit, node.memory * max(gpus / node.gpus, cpus / node.cpus))) for node in nodes]

    def fits_after_maintenance(self, resources: Resources) -> bool:
        fitting = [node for node in self.nodes if node.fits(resources)]
        return len(fitting) >= resources.nodes and not all(node.in_service for node in fitting)

    def _limit(self, name: str) -> float:
        return _number(self.fields, name) or _number(self.config, name) or math.inf

    def _has_default(self, name: str) -> bool:
        return any(name in fields.get("JobDefaults", "") or name in fields for fields in (self.fields, self.config))


def read_partitions(settings: SlurmSettings) -> list[Partition]:
    """The partitions of the clusters that the settings name. Empty if Slurm hides them."""
    partitions = []
    for cluster in (requested(settings, "clusters") or "").split(","):  # scontrol takes one at a time
        config = dict(re.findall(r"(?m)^(\w+) +=[ ]?(\S*)", _show(cluster, "config")))
        nodes = _records(_show(cluster, "nodes"))
        for fields in _records(_show(cluster, "partitions")):
            name, limit = fields.get("PartitionName", ""), fields.get("MaxTime", "")
            if name:
                own = [_node(node) for node in nodes if name in node.get("Partitions", "").split(",")]
                seconds = parse_duration(limit) if limit[:1].isdigit() else math.inf
                partitions.append(Partition(name, fields.get("State") == "UP", seconds, own, fields, config))
    return partitions


def with_node_share(resources: Resources, partitions: list[Partition], settings: SlurmSettings) -> Resources:
    """Add the CPUs and the memory that go with the GPUs, unless they are given. Slurm would give the job one CPU.

    Where nodes differ the smallest share is taken, so that the job can run on any of them.
    """
    gpus, cpus, memory = resources.gpus, resources.cpus, resources.memory
    if not cpus and not _names_any(settings, _CPU_OPTIONS):
        cpus = min((share for each in partitions for share in each.cpus_for(gpus)), default=0) or None
    if not memory and not _names_any(settings, (*MEMORY_OPTIONS, "exclusive")):
        mib = min((share for each in partitions for share in each.memory_for(gpus, cpus or 0)), default=0)
        memory = ByteSize(mib * _MIB) or None
    return resources.model_copy(update={"cpus": cpus, "memory": memory})


def _names_any(settings: SlurmSettings, options: tuple[str, ...]) -> bool:
    return any(requested(settings, option) is not None for option in options)


def _show(cluster: str, what: str) -> str:
    return run_slurm("scontrol", *cluster_flags(cluster), "--all", "--oneliner", "show", what)


def _records(output: str) -> list[Fields]:
    """Parse each line of scontrol into fields. The first of two equal keys wins, because free text comes last."""
    return [dict(reversed(re.findall(r"(\w+)=(\S*)", line))) for line in output.splitlines()]


def _node(fields: Fields) -> NodeResources:
    threads = _number(fields, "ThreadsPerCore") or 1
    cpus = _number(fields, "CPUEfctv") or _number(fields, "CPUTot") - threads * _number(fields, "CoreSpecCount")
    return NodeResources(
        gpus=count_gpus(fields.get("Gres", "")),
        cpus=max(cpus, 1),
        threads_per_core=threads,
        memory=_number(fields, "RealMemory") - _number(fields, "MemSpecLimit"),
        in_service=not _OUT_OF_SERVICE.search(fields.get("State", "")),
    )


def _number(fields: Fields, name: str) -> int:
    """A field as a number. 0 if it is missing or UNLIMITED."""
    return int(value) if (value := fields.get(name, "")).isdigit() else 0
