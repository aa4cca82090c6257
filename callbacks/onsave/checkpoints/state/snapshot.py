"""Copies the training state to host memory, so that it can be written while training continues."""

import copy
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed.tensor import DTensor

from onsave.base.errors import OnsaveError
from onsave.checkpoints import ranks
from onsave.checkpoints.state.pending import DeferredWrite

_IMMUTABLE = (str, int, float, bool, type(None))
_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, DTensor)
_USABLE_FRACTION = 0.9  # of the free memory
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")

_ShapeAndDtype = tuple[torch.Size, torch.dtype]


class Snapshot:
    """Replaces the tensors in `writes` with copies, in two stages.

    The constructor runs on the training thread, and copies the tensors that may change at any time. `finish` copies
    the rest: `stable` has the ids of the tensors that change only in an optimizer step.
    """

    def __init__(self, writes: list[DeferredWrite], buffers: "BufferPool", stable: set[int]) -> None:
        self._writes, self._buffers, self._stable = writes, buffers, stable
        self._copies: dict[int, torch.Tensor] = {}  # by the original's id, so that tied weights stay tied
        self._late: dict[int, tuple[torch.Tensor, int]] = {}  # for `finish` to copy: each tensor and its version
        self._devices: set[torch.device] = set()
        originals = [deferred.state for deferred in writes]  # keep them alive, or Python could reuse their ids
        for deferred, state in zip(writes, originals, strict=True):
            deferred.state = map_tensors(state, self._gather if deferred.gather else self._copy_unless_stable)
        gpus = [device for device in self._devices if device.type == "cuda"]
        self._ready = {device: torch.cuda.current_stream(device).record_event() for device in gpus}

    def finish(self) -> None:
        """Call on any thread, before the next optimizer step."""
        with self._side_streams():
            copies = {key: self._buffers.copy(tensor) for key, (tensor, _) in self._late.items()}
        if any(tensor._version != version for tensor, version in self._late.values()):
            raise OnsaveError(
                "the weights were changed outside an optimizer step while they were being copied. "
                "Wait for the save before changing them, or leave out async_checkpoint."
            )
        for deferred in self._writes:
            deferred.state = map_tensors(deferred.state, lambda tensor: copies.get(id(tensor), tensor))

    def _copy_unless_stable(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) not in _PLAIN_TENSOR_TYPES or tensor.layout is not torch.strided:
            return copy.deepcopy(tensor)  # quantized or sparse: it does not fit a plain buffer
        self._devices.add(_local_tensor(tensor).device)
        if id(tensor) in self._stable:
            self._late[id(tensor)] = tensor, tensor._version
            return tensor
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = self._buffers.copy(tensor)
        return self._copies[id(tensor)]

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor | None:
        full = full_tensor(tensor)
        self._devices.add(full.device)
        return self._buffers.copy(full) if ranks.is_main() else None

    @contextmanager
    def _side_streams(self) -> Iterator[None]:
        """Copy on separate CUDA streams: after the kernels queued before the save, in parallel with later ones."""
        streams = [torch.cuda.Stream(device) for device in self._ready]
        with ExitStack() as stack:
            for stream in streams:
                stream.wait_event(self._ready[stream.device])
                stack.enter_context(torch.cuda.stream(stream))
            yield
        for stream in streams:
            stream.synchronize()


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The full tensor of a sharded one. Call on every rank."""
    with torch.no_grad():
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def map_tensors(state: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A deep copy of nested state, in which each tensor is replaced with `change(tensor)`."""
    if isinstance(state, _IMMUTABLE):
        return state
    if isinstance(state, torch.Tensor):
        return change(state)
    if isinstance(state, dict):
        return {key: map_tensors(value, change) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map_tensors(value, change) for value in state)
    return copy.deepcopy(state)


def tensors_in(state: Any) -> list[torch.Tensor]:
    """The tensors in nested state, without duplicates."""
    found: dict[int, torch.Tensor] = {}
    map_tensors(state, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


class BufferPool:
    """Host memory for one copy of the state. It is reused: a copy into new memory takes eight times as long."""

    def __init__(self) -> None:
        self._all: defaultdict[_ShapeAndDtype, list[torch.Tensor]] = defaultdict(list)
        self._in_use: Counter[_ShapeAndDtype] = Counter()

    def missing_bytes(self, tensors: Iterable[torch.Tensor]) -> int:
        """How much more memory copies of these tensors would take."""
        wanted = Counter(_shape_and_dtype(_local_tensor(tensor)) for tensor in tensors)
        return sum(
            max(count - len(self._all[kind]), 0) * kind[0].numel() * kind[1].itemsize for kind, count in wanted.items()
        )

    def reserve(self, tensors: Iterable[torch.Tensor]) -> None:
        """Allocate and touch the memory ahead of the first save."""
        for tensor in tensors:
            self._take(_local_tensor(tensor)).zero_()
        self.release()

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy from a GPU is asynchronous: it is only queued on the current stream."""
        source = _local_tensor(tensor).detach()
        copied = self._take(source).copy_(source, non_blocking=source.is_cuda)
        # `from_local` would move the copy back to the mesh's device.
        return DTensor(copied, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else copied

    def release(self) -> None:
        """Call when the copies are on disk, so that their memory can be reused."""
        self._in_use.clear()

    def _take(self, like: torch.Tensor) -> torch.Tensor:
        shape, dtype = kind = _shape_and_dtype(like)
        if self._in_use[kind] == len(self._all[kind]):
            self._all[kind].append(torch.empty(shape, dtype=dtype, device="cpu", pin_memory=like.is_cuda))
        self._in_use[kind] += 1
        return self._all[kind][self._in_use[kind] - 1]


def _local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _shape_and_dtype(tensor: torch.Tensor) -> _ShapeAndDtype:
    return tensor.shape, tensor.dtype


def available_bytes(*, shared: bool) -> int:
    """Free memory, within the job's limit. With `shared`, it is divided among the ranks on this host."""
    free = min([psutil.virtual_memory().available, *_available_in_cgroups()])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if shared else 1
    return int(free * _USABLE_FRACTION / local_ranks)


def _available_in_cgroups() -> Iterator[int]:
    """Slurm and containers kill a job at its cgroup's limit, however much the host has free."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        root = _CGROUPS / controllers
        limit, usage = ("limit_in_bytes", "usage_in_bytes") if controllers else ("max", "current")
        own = Path(path.lstrip("/"))
        for group in (root / name for name in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such file, or no limit
                unused = int((group / f"memory.{limit}").read_text()) - int((group / f"memory.{usage}").read_text())
                yield unused + _cached_bytes(group)


def _cached_bytes(group: Path) -> int:
    """The page cache, which holds earlier checkpoints, counts as used. But the kernel frees it when necessary."""
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return sum(int(counts.get(f"total_{kind}", counts.get(kind, 0))) for kind in ("active_file", "inactive_file"))
