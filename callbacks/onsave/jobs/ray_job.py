"""The inside of a Ray job: it reserves the nodes, and runs a launcher on each through an actor."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import ray

from onsave.base.errors import OnsaveError
from onsave.jobs.environment import scrubbed
from onsave.jobs.launchers import Command
from onsave.jobs.node import free_port, node_command
from onsave.jobs.plan import Plan
from onsave.jobs.process import Process
from onsave.jobs.ray_bundles import request_of
from onsave.jobs.ray_resources import RayResourceManager
from onsave.jobs.supervise import NodeLost

_QUEUE_SECONDS = 24 * 3600


@ray.remote
class _Node:
    def address(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), free_port()

    def start(self, argv: list[str], cwd: str, log: Path) -> None:
        # Ray hides no GPU from an actor that has asked for none.
        env = scrubbed(os.environ) | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, ray.get_gpu_ids()))}
        with log.open("ab") as output:
            self._process = Process(Command(argv), cwd, env, stdout=output, stderr=output)

    def relay(self, method: str, *arguments: int) -> int | None:
        return getattr(self._process, method)(*arguments)


class _RemoteProcess:
    """A `Process` on another node."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def poll(self) -> int | None:
        return _get(self._node.relay.remote("poll"))

    def warn(self) -> None:
        _get(self._node.relay.remote("warn"))

    def stop(self, signum: int) -> None:
        _get(self._node.relay.remote("stop", signum))

    def kill(self) -> None:
        _get(self._node.relay.remote("kill"))


@contextmanager
def reserved_nodes(plan: Plan, log: Path) -> Iterator[Callable[[Plan], list[_RemoteProcess]]]:
    with RayResourceManager() as cluster:
        try:
            places = cluster.reserve(timeout=_QUEUE_SECONDS, **asdict(request_of(plan)))
        except TimeoutError as error:
            raise OnsaveError(str(error)) from None
        yield partial(_start, places, log)


def _start(places: list[dict[str, Any]], log: Path, plan: Plan) -> list[_RemoteProcess]:
    nodes = [_Node.options(**place).remote() for place in places]  # type: ignore[attr-defined]
    address, port = _get(nodes[0].address.remote())
    master = (address, plan.master_port or port)
    _get([node.start.remote(node_command(plan, master, rank), plan.cwd, log) for rank, node in enumerate(nodes)])
    return [_RemoteProcess(node) for node in nodes]


def _get(results: Any) -> Any:
    try:
        return ray.get(results)
    except ray.exceptions.RayTaskError as error:
        raise OnsaveError(f"a Ray node could not start the job: {error.cause}. Do all share its folders?") from None
    except ray.exceptions.RayError as error:
        raise NodeLost(f"one of its Ray nodes was lost: {str(error).splitlines()[0]}") from None
