"""Host memory for one copy of the state. It is reused: a copy into fresh memory takes eight times as long."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor

_Kind = tuple[torch.Size, torch.dtype]


class Buffers:
    def __init__(self) -> None:
        self._all: defaultdict[_Kind, list[torch.Tensor]] = defaultdict(list)
        self._in_use: Counter[_Kind] = Counter()

    def missing_bytes(self, tensors: Iterable[torch.Tensor]) -> int:
        """How much more memory copies of these tensors would take."""
        wanted = Counter(_kind(local(tensor)) for tensor in tensors)
        return sum(
            max(count - len(self._all[kind]), 0) * kind[0].numel() * kind[1].itemsize for kind, count in wanted.items()
        )

    def reserve(self, tensors: Iterable[torch.Tensor]) -> None:
        """Allocate and touch the memory ahead of the first save."""
        for tensor in tensors:
            self._take(local(tensor)).zero_()
        self.release()

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """From a device the copy is only queued, on the current stream."""
        source = local(tensor).detach()
        copied = self._take(source).copy_(source, non_blocking=source.is_cuda)
        # `from_local` would move the copy back to the mesh's device.
        return DTensor(copied, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else copied

    def release(self) -> None:
        """The copies are written: their memory may be used again."""
        self._in_use.clear()

    def _take(self, like: torch.Tensor) -> torch.Tensor:
        shape, dtype = kind = _kind(like)
        if self._in_use[kind] == len(self._all[kind]):
            self._all[kind].append(torch.empty(shape, dtype=dtype, device="cpu", pin_memory=like.is_cuda))
        self._in_use[kind] += 1
        return self._all[kind][self._in_use[kind] - 1]


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _kind(tensor: torch.Tensor) -> _Kind:
    return tensor.shape, tensor.dtype
