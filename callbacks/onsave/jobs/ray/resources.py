"""Reserves resources on a Ray cluster: turns a request for workers into a placement group, and removes it after use."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

from onsave.base.errors import BadInput, OnsaveError
from onsave.jobs.folder import JobSpec

NOT_INSTALLED = "Ray is not installed. Install it with: pip install 'onsave[ray]'"

Amounts = dict[str, float]  # by Ray's names: CPU, GPU, memory


class RayResourceManager:
    """Placement groups that last as long as a `with` block.

        with onsave.RayResourceManager() as cluster:
            workers = cluster.reserve(workers=4, gpus=2)
            ray.get([train.options(**worker).remote(rank) for rank, worker in enumerate(workers)])

    It uses the process's connection to Ray if there is one. Otherwise it connects to `address` for the block.
    """

    def __init__(self, address: str = "auto") -> None:
        self._address = address
        try:
            self._ray: Any = import_module("ray")
        except ImportError:
            raise BadInput(NOT_INSTALLED) from None
        self._cleanup: ExitStack | None = None

    def __enter__(self) -> Self:
        cleanup = ExitStack()
        if not self._ray.is_initialized():
            try:
                self._ray.init(address=self._address, logging_level="warning")
            except (ConnectionError, self._ray.exceptions.AuthenticationError) as error:
                raise OnsaveError(f'could not connect to Ray at "{self._address}": {error}') from None
            cleanup.callback(self._ray.shutdown)
        self._cleanup = cleanup
        return self

    def __exit__(self, *_: object) -> None:
        cleanup, self._cleanup = self._exit_stack(), None
        cleanup.close()

    def nodes(self) -> list[Amounts]:
        """The resources of each live node, by Ray's names."""
        self._exit_stack()
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def reserve(self, workers: int = 1, *, timeout: float = 600, **request: Any) -> list[dict[str, Any]]:
        """Wait until resources are reserved for all workers. Returns, for each, the `options` of its Ray task or actor.

        Args:
            workers: the number of workers.
            timeout: the seconds to wait for busy nodes, before `TimeoutError`.
            gpus, cpus, memory: for each worker. By default it gets CPUs in proportion to its GPUs, or one CPU.
            per_host: put this many workers on each host, and the remainder on one more.
            spread: prefer many hosts to few.
            whole_nodes: give each worker all CPUs and GPUs of a node.
        """
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        placement = place_workers(WorkerRequest(workers=workers, **request), self.nodes())
        with ExitStack() as undo:
            group = self._ray.util.placement_group(placement.bundles, placement.strategy)
            undo.callback(self._ray.util.remove_placement_group, group)
            if not group.wait(timeout):
                free = _describe([self._ray.available_resources()])
                raise TimeoutError(
                    f"waited {timeout:g} s for Ray to find {_describe(placement.bundles)}. Free: {free}."
                )
            self._exit_stack().enter_context(undo.pop_all())
        return [
            {
                "num_cpus": amounts.get("CPU", 0),
                "num_gpus": amounts.get("GPU", 0),
                "memory": amounts.get("memory"),
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle),
            }
            for bundle, amounts in placement.workers
        ]

    def _exit_stack(self) -> ExitStack:
        if self._cleanup is None:
            raise BadInput("use RayResourceManager in a `with` block, so that its resources are released.")
        return self._cleanup


@dataclass(frozen=True, kw_only=True)
class WorkerRequest:
    """The arguments of `RayResourceManager.reserve`. `gpus`, `cpus` and `memory` are for each worker."""

    workers: int = 1
    gpus: int = 0
    cpus: float | None = None
    memory: int | None = None
    per_host: int | None = None
    spread: bool = False
    whole_nodes: bool = False

    def __post_init__(self) -> None:
        for name, minimum in {"workers": 1, "gpus": 0, "per_host": 1, "memory": 1}.items():
            if (value := getattr(self, name)) is not None and (not isinstance(value, int) or value < minimum):
                raise BadInput(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
        if self.cpus is not None and not (isinstance(self.cpus, int | float) and 0 < self.cpus < math.inf):
            raise BadInput(f"cpus must be a number above 0, not {self.cpus!r}.")
        if self.whole_nodes and (self.gpus or self.cpus or self.memory or self.per_host):
            raise BadInput("whole_nodes gives each worker all of a node. Remove gpus, cpus, memory and per_host.")

    @classmethod
    def for_job(cls, spec: JobSpec) -> Self:
        """The request for a job: one worker on each of its nodes."""
        cpus = spec.cpus or (None if spec.gpus else spec.slots[0])
        return cls(workers=spec.nodes, gpus=spec.gpus, cpus=cpus, memory=spec.memory or None, per_host=1)


@dataclass(frozen=True)
class Placement:
    bundles: list[Amounts]
    strategy: str
    workers: list[tuple[int, Amounts]]  # for each worker, the index of its bundle and its share of that bundle


def place_workers(request: WorkerRequest, nodes: Sequence[Mapping[str, float]]) -> Placement:
    """Assign the workers to bundles. Raises `BadInput` if the request would not fit even with all nodes idle."""
    if request.whole_nodes:
        return _whole_nodes(request, nodes)
    worker = _worker_resources(request, nodes)
    capacity = sorted((_workers_that_fit(worker, node) for node in nodes), reverse=True)
    size = request.per_host or 1
    sizes = [min(size, request.workers - first) for first in range(0, request.workers, size)]
    if request.per_host:
        fits = len(sizes) <= len(capacity) and all(
            wanted <= free for wanted, free in zip(sizes, capacity, strict=False)
        )
        strategy = "STRICT_SPREAD"
    else:
        fits = request.workers <= sum(capacity)
        strategy = "SPREAD" if request.spread else "PACK"
    if not fits:
        raise _never_fits_error(
            _describe([worker] * request.workers) + (f", {size} per host" if request.per_host else ""), nodes
        )
    bundles = [{name: amount * size for name, amount in worker.items()} for size in sizes]
    return Placement(bundles, strategy, [(index, worker) for index, size in enumerate(sizes) for _ in range(size)])


def _describe(groups: Sequence[Mapping[str, float]]) -> str:
    """The bundles as text, such as `2 x (8 CPU, 4 GPU) + 1 x (2 CPU)`."""
    counts = Counter(", ".join(_quantities(amounts)) or "nothing" for amounts in groups)
    return " + ".join(f"{count} x ({text})" for text, count in counts.items())


def _quantities(amounts: Mapping[str, float]) -> list[str]:
    memory = [f"{amounts['memory'] / 2**30:.3g} GiB"] if amounts.get("memory") else []
    return [f"{amounts[name]:g} {name}" for name in ("CPU", "GPU") if amounts.get(name)] + memory


def _worker_resources(request: WorkerRequest, nodes: Sequence[Mapping[str, float]]) -> Amounts:
    cpus = request.cpus or (_default_cpus(request, nodes) if request.gpus else 1)
    amounts = {"CPU": cpus, "GPU": request.gpus, "memory": request.memory}
    return {name: amount for name, amount in amounts.items() if amount}


def _default_cpus(request: WorkerRequest, nodes: Sequence[Mapping[str, float]]) -> float:
    """A worker's CPUs, from the node with the fewest per GPU. Rounded down, so that every GPU can get a worker."""
    needed = request.gpus * min(request.per_host or 1, request.workers)
    shares = [node.get("CPU", 0) * request.gpus / node["GPU"] for node in nodes if node.get("GPU", 0) >= needed]
    share = min(shares, default=1)
    return math.floor(share) or math.floor(share * 16) / 16  # sixteenths add up exactly, also in Ray's arithmetic


def _workers_that_fit(worker: Amounts, node: Mapping[str, float]) -> int:
    return min(math.floor(round(node.get(name, 0) / amount, 6)) for name, amount in worker.items())


def _whole_nodes(request: WorkerRequest, nodes: Sequence[Mapping[str, float]]) -> Placement:
    """Choose the largest nodes. If any node has GPUs, those without (often the head) are left out."""
    kind = "GPU" if any(node.get("GPU") for node in nodes) else "CPU"
    sizes = [{name: node[name] for name in ("CPU", "GPU") if node.get(name)} for node in nodes if node.get(kind)]
    if len(sizes) < request.workers:
        raise _never_fits_error(f"{request.workers} whole {kind} nodes", nodes)
    largest = sorted(sizes, key=lambda size: (size[kind], size.get("CPU", 0)), reverse=True)[: request.workers]
    return Placement(largest, "STRICT_SPREAD", list(enumerate(largest)))


def _never_fits_error(wanted: str, nodes: Sequence[Mapping[str, float]]) -> BadInput:
    return BadInput(f"{wanted} can never fit Ray's nodes, which are {_describe(nodes)}. Ask for less, or add nodes.")
