"""Turns a request for workers into the bundles of a Ray placement group. Pure: it needs no Ray."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onsave.base.errors import BadInput
from onsave.jobs.plan import Plan

Amounts = dict[str, float]  # by Ray's names: CPU, GPU, memory


@dataclass(frozen=True, kw_only=True)
class Request:
    """`gpus`, `cpus` and `memory` are those of one worker."""

    workers: int = 1
    gpus: int = 0
    cpus: float | None = None
    memory: int | None = None
    per_host: int | None = None
    spread: bool = False
    whole_nodes: bool = False

    def __post_init__(self) -> None:
        for name, least in {"workers": 1, "gpus": 0, "per_host": 1, "memory": 1}.items():
            if (value := getattr(self, name)) is not None and (not isinstance(value, int) or value < least):
                raise BadInput(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if self.cpus is not None and not (isinstance(self.cpus, int | float) and 0 < self.cpus < math.inf):
            raise BadInput(f"cpus must be a number above 0, not {self.cpus!r}.")
        if self.whole_nodes and (self.gpus or self.cpus or self.memory or self.per_host):
            raise BadInput("whole_nodes gives each worker all of a node. Drop gpus, cpus, memory and per_host.")


@dataclass(frozen=True)
class Layout:
    bundles: list[Amounts]
    strategy: str
    workers: list[tuple[int, Amounts]]  # each one's bundle, and its part of that bundle


def request_of(plan: Plan) -> Request:
    """A job has one worker on each of its nodes."""
    cpus = plan.cpus or (None if plan.gpus else plan.slots[0])
    return Request(workers=plan.nodes, gpus=plan.gpus, cpus=cpus, memory=plan.memory or None, per_host=1)


def lay_out(request: Request, nodes: Sequence[Mapping[str, float]]) -> Layout:
    """Raises `BadInput` if the request would not fit even with all nodes idle."""
    if request.whole_nodes:
        return _whole_nodes(request, nodes)
    worker = _one_worker(request, nodes)
    room = sorted((_room_for(worker, node) for node in nodes), reverse=True)
    size = request.per_host or 1
    sizes = [min(size, request.workers - first) for first in range(0, request.workers, size)]
    if request.per_host:
        fits = len(sizes) <= len(room) and all(wanted <= free for wanted, free in zip(sizes, room, strict=False))
        strategy = "STRICT_SPREAD"
    else:
        fits = request.workers <= sum(room)
        strategy = "SPREAD" if request.spread else "PACK"
    if not fits:
        raise _never_fits(
            describe([worker] * request.workers) + (f", {size} a host" if request.per_host else ""), nodes
        )
    bundles = [{name: amount * size for name, amount in worker.items()} for size in sizes]
    return Layout(bundles, strategy, [(index, worker) for index, size in enumerate(sizes) for _ in range(size)])


def describe(groups: Sequence[Mapping[str, float]]) -> str:
    """Such as `2 x (8 CPU, 4 GPU) + 1 x (2 CPU)`."""
    counts = Counter(", ".join(_quantities(amounts)) or "nothing" for amounts in groups)
    return " + ".join(f"{count} x ({text})" for text, count in counts.items())


def _quantities(amounts: Mapping[str, float]) -> list[str]:
    memory = [f"{amounts['memory'] / 2**30:.3g} GiB"] if amounts.get("memory") else []
    return [f"{amounts[name]:g} {name}" for name in ("CPU", "GPU") if amounts.get(name)] + memory


def _one_worker(request: Request, nodes: Sequence[Mapping[str, float]]) -> Amounts:
    cpus = request.cpus or (_share_of_cpus(request, nodes) if request.gpus else 1)
    amounts = {"CPU": cpus, "GPU": request.gpus, "memory": request.memory}
    return {name: amount for name, amount in amounts.items() if amount}


def _share_of_cpus(request: Request, nodes: Sequence[Mapping[str, float]]) -> float:
    """By the node with the fewest CPUs a GPU, and rounded down, so that no GPU is left idle for lack of CPUs."""
    needed = request.gpus * min(request.per_host or 1, request.workers)
    shares = [node.get("CPU", 0) * request.gpus / node["GPU"] for node in nodes if node.get("GPU", 0) >= needed]
    share = min(shares, default=1)
    return math.floor(share) or math.floor(share * 16) / 16  # sixteenths add up exactly, also in Ray's arithmetic


def _room_for(worker: Amounts, node: Mapping[str, float]) -> int:
    return min(math.floor(round(node.get(name, 0) / amount, 6)) for name, amount in worker.items())


def _whole_nodes(request: Request, nodes: Sequence[Mapping[str, float]]) -> Layout:
    """The largest nodes. Where any has GPUs, one without (often the head) is not a worker's node."""
    kind = "GPU" if any(node.get("GPU") for node in nodes) else "CPU"
    sizes = [{name: node[name] for name in ("CPU", "GPU") if node.get(name)} for node in nodes if node.get(kind)]
    if len(sizes) < request.workers:
        raise _never_fits(f"{request.workers} whole {kind} nodes", nodes)
    largest = sorted(sizes, key=lambda size: (size[kind], size.get("CPU", 0)), reverse=True)[: request.workers]
    return Layout(largest, "STRICT_SPREAD", list(enumerate(largest)))


def _never_fits(wanted: str, nodes: Sequence[Mapping[str, float]]) -> BadInput:
    return BadInput(f"{wanted} can never fit Ray's nodes, which are {describe(nodes)}. Ask for less, or add nodes.")
