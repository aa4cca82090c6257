"""Reserves places on a Ray cluster for the workers of a job, and always gives them back."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any, Self

from onsave.base.errors import BadInput, OnsaveError
from onsave.jobs.ray_bundles import Amounts, Request, describe, lay_out

NOT_INSTALLED = "Ray is not installed. Install it with: pip install 'onsave[ray]'"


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
        cleanup, self._cleanup = self._entered(), None
        cleanup.close()

    def nodes(self) -> list[Amounts]:
        """The resources of each living node, by Ray's names."""
        self._entered()
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def reserve(self, workers: int = 1, *, timeout: float = 600, **request: Any) -> list[dict[str, Any]]:
        """Wait until all workers have their places. Returns, for each, the `options` of its Ray task or actor.

        Args:
            workers: how many.
            timeout: the seconds to wait for busy nodes, before `TimeoutError`.
            gpus, cpus, memory: of one worker. By default it has the CPUs that go with its GPUs, or one CPU.
            per_host: put this many workers on each host, and the remainder on one more.
            spread: prefer many hosts to few.
            whole_nodes: give each worker all CPUs and GPUs of a node.
        """
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        layout = lay_out(Request(workers=workers, **request), self.nodes())
        with ExitStack() as undo:
            group = self._ray.util.placement_group(layout.bundles, layout.strategy)
            undo.callback(self._ray.util.remove_placement_group, group)
            if not group.wait(timeout):
                free = describe([self._ray.available_resources()])
                raise TimeoutError(f"waited {timeout:g} s for Ray to find {describe(layout.bundles)}. Free: {free}.")
            self._entered().enter_context(undo.pop_all())
        return [
            {
                "num_cpus": amounts.get("CPU", 0),
                "num_gpus": amounts.get("GPU", 0),
                "memory": amounts.get("memory"),
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle),
            }
            for bundle, amounts in layout.workers
        ]

    def _entered(self) -> ExitStack:
        if self._cleanup is None:
            raise BadInput("use RayResourceManager in a `with` block, which gives its resources back.")
        return self._cleanup
