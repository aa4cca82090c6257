"""Ray's Jobs API, with a timeout on every request."""

from typing import Any

from ray.job_submission import JobSubmissionClient
from ray.util.state import list_nodes

from onsave.jobs.ray_bundles import Amounts

_TIMEOUT = 60
_MOST_NODES = 10_000  # that Ray lists at once


class Client(JobSubmissionClient):
    def _do_request(self, *arguments: Any, **options: Any) -> Any:
        return super()._do_request(*arguments, **{"timeout": _TIMEOUT, **options})  # the only place to give one

    def nodes(self) -> list[Amounts]:
        alive = list_nodes(self.get_address(), [("state", "=", "ALIVE")], limit=_MOST_NODES, timeout=_TIMEOUT)
        return [node.resources_total for node in alive]
