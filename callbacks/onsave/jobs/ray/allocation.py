"""Inside a Ray job: reserves the nodes, and starts a launcher on each of them through an actor."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger
from onsave.jobs.allocation import Allocation, node_command
from onsave.jobs.folder import LOG, JobSpec
from onsave.jobs.launchers import free_port
from onsave.jobs.processes import Child, Command, NodeLost, Process, without_parent_job
from onsave.jobs.ray.resources import RayResourceManager, WorkerRequest
from onsave.jobs.ray.waiting import next_to_send

_RESERVATION_TIMEOUT = 24 * 3600  # seconds


class RayAllocation(Allocation):
    scheduler = "ray"

    @classmethod
    def for_job(cls, spec: JobSpec) -> Self:
        return cls(spec.name)

    @contextmanager
    def reserve_nodes(self, spec: JobSpec, folder: Path) -> Iterator[None]:
        self._folder = folder
        request = WorkerRequest.for_job(spec)
        with ExitStack() as stack:
            stack.callback(_send_next_job, folder)  # also if this one never starts
            cluster = stack.enter_context(RayResourceManager())
            try:
                self._actor_options = cluster.reserve(timeout=_RESERVATION_TIMEOUT, **asdict(request))
            except TimeoutError as error:
                raise OnsaveError(str(error)) from None
            yield

    def start_launchers(self, spec: JobSpec) -> Sequence[Child]:
        import ray

        actor_class = ray.remote(_NodeActor)
        actors = [actor_class.options(**options).remote() for options in self._actor_options]
        address, port = _get(actors[0].address.remote())
        master = (address, spec.master_port or port)
        commands = [node_command(spec, master, rank) for rank in range(len(actors))]
        log = self._folder / LOG
        _get([actor.start.remote(argv, spec.cwd, log) for actor, argv in zip(actors, commands, strict=True)])
        _send_next_job(self._folder)
        return [_RemoteProcess(actor) for actor in actors]

    def was_cancelled(self, folder: Path) -> bool:
        return True  # `ray job stop` sends the signal, and writes no file


def _send_next_job(folder: Path) -> None:
    if not (following := next_to_send(folder)):
        return
    from onsave.jobs.ray.scheduler import RayScheduler  # slow to import
    from onsave.settings.run import Settings

    try:
        RayScheduler(Settings()).send(following)
    except (OnsaveError, OSError) as error:
        logger.warning(f"the next job, {following.name}, was not sent to Ray. `onsave sync` will send it. {error}")


class _NodeActor:
    """Runs on one node of the job, and owns the process there."""

    def address(self) -> tuple[str, int]:
        import ray

        return ray.util.get_node_ip_address(), free_port()

    def start(self, argv: list[str], cwd: str, log: Path) -> None:
        import ray

        # Set it here, because Ray leaves all GPUs visible to an actor that asked for none.
        env = without_parent_job(os.environ) | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, ray.get_gpu_ids()))}
        with log.open("ab") as output:
            self._process = Process(Command(argv), cwd, env, stdout=output, stderr=output)

    def call(self, method: str, *arguments: int) -> int | None:
        return getattr(self._process, method)(*arguments)


class _RemoteProcess:
    """A `Child` on another node."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def poll(self) -> int | None:
        return _get(self._actor.call.remote("poll"))

    def warn(self) -> None:
        _get(self._actor.call.remote("warn"))

    def stop(self, signum: int) -> None:
        _get(self._actor.call.remote("stop", signum))

    def kill(self) -> None:
        _get(self._actor.call.remote("kill"))


def _get(references: Any) -> Any:
    """`ray.get`, with Ray's errors translated."""
    import ray

    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        raise OnsaveError(
            f"a Ray node could not start the job: {error.cause}. Check that every node can reach the job's folders."
        ) from None
    except ray.exceptions.RayError as error:
        raise NodeLost(f"one of its Ray nodes was lost: {str(error).splitlines()[0]}") from None
