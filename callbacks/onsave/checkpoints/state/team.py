"""The ranks that write a checkpoint together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from onsave.base.errors import OnsaveError
from onsave.checkpoints import ranks
from onsave.checkpoints.state.reading import first_cause

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    group: Any = None  # None is the default process group, which only the training thread may use
    size: int = field(default_factory=ranks.world_size)

    @classmethod
    def apart(cls) -> Self:
        """On every rank. A team with a CPU group of its own, which waits for no device and disturbs no training."""
        return cls(dist.new_group(backend="gloo") if ranks.world_size() > 1 else None)

    def do(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If the work fails on one rank, it raises on all."""
        if ranks.world_size() != self.size:  # each rank would take itself for the only one
            raise OnsaveError("the process group was destroyed during the save. Call manager.wait() before that.")
        result = failure = cause = None
        try:
            result = work()
        except (Exception, CheckpointException) as error:
            cause = first_cause(error) if isinstance(error, CheckpointException) else error
            failure = str(cause) if isinstance(cause, OnsaveError | OSError) else repr(cause)
        outcomes: list[Any] = [(result, failure)] * self.size
        if len(outcomes) > 1:
            dist.all_gather_object(outcomes, outcomes[0], group=self.group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise OnsaveError(f"rank {rank}: {failure}" if len(outcomes) > 1 else failure) from cause
        return [result for result, _ in outcomes]

    def all(self, answer: bool) -> bool:
        """Whether every rank says yes. For a team that is apart."""
        if self.group is None:
            return answer
        vote = torch.tensor(int(answer), device="cpu")
        dist.all_reduce(vote, dist.ReduceOp.MIN, group=self.group)
        return bool(vote)
