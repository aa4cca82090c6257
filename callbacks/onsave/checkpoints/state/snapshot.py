"""Copies the training state to host memory, so that it can be written while training continues."""

import copy
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onsave.base.errors import OnsaveError
from onsave.checkpoints import ranks
from onsave.checkpoints.state.buffers import BufferPool, local_tensor
from onsave.checkpoints.state.pending import DeferredWrite

_IMMUTABLE = (str, int, float, bool, type(None))
_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, DTensor)


class Snapshot:
    """Replaces the tensors in `writes` with copies, in two stages.

    The constructor runs on the training thread, and copies the tensors that may change at any time. `finish` copies
    the rest: `stable` has the ids of the tensors that change only in an optimizer step.
    """

    def __init__(self, writes: list[DeferredWrite], buffers: BufferPool, stable: set[int]) -> None:
        self._writes, self._buffers, self._stable = writes, buffers, stable
        self._copies: dict[int, torch.Tensor] = {}  # by the original's id, so that tied weights stay tied
        self._gathered: dict[int, torch.Tensor | None] = {}
        self._late: dict[int, tuple[torch.Tensor, int]] = {}  # for `finish` to copy: each tensor and its version
        self._devices: set[torch.device] = set()
        originals = [deferred.state for deferred in writes]  # keep them alive, or Python could reuse their ids
        buffers.reserve(tensors_to_copy(writes, skip=stable))
        for deferred, state in zip(writes, originals, strict=True):
            deferred.state = map_tensors(state, self._gather if deferred.gather else self._copy_unless_stable)
        gpus = [device for device in self._devices if device.type == "cuda"]
        self._ready = {device: torch.cuda.current_stream(device).record_event() for device in gpus}

    def finish(self) -> None:
        """Call on any thread, before the next optimizer step."""
        self._buffers.reserve(tensor for tensor, _ in self._late.values())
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
        if not _fits_a_buffer(tensor):
            return copy.deepcopy(tensor)
        self._devices.add(local_tensor(tensor).device)
        if id(tensor) in self._stable:
            self._late[id(tensor)] = tensor, tensor._version
            return tensor
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = self._buffers.copy(tensor)
        return self._copies[id(tensor)]

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if id(tensor) not in self._gathered:
            full = full_tensor(tensor)
            self._devices.add(full.device)
            self._gathered[id(tensor)] = self._buffers.copy(full) if ranks.is_main() else None
        return self._gathered[id(tensor)]

    @contextmanager
    def _side_streams(self) -> Iterator[None]:
        """Copy on separate CUDA streams: after the kernels queued before the save, in parallel with later ones."""
        streams = [torch.cuda.Stream(device) for device in self._ready]
        with ExitStack() as stack:
            for stream in streams:
                stream.wait_event(self._ready[stream.device])
                stack.callback(stream.synchronize)
                stack.enter_context(torch.cuda.stream(stream))
            yield


def tensors_to_copy(writes: list[DeferredWrite], skip: Container[int] = ()) -> list[torch.Tensor]:
    """The tensors for which this rank needs a buffer. One that will be gathered is given as a whole meta tensor."""
    local = tensors_in([deferred.state for deferred in writes if not deferred.gather])
    gathered = tensors_in([deferred.state for deferred in writes if deferred.gather and ranks.is_main()])
    return [
        *(tensor for tensor in local if id(tensor) not in skip and _fits_a_buffer(tensor)),
        *(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in gathered),
    ]


def _fits_a_buffer(tensor: torch.Tensor) -> bool:
    """False for a quantized or sparse tensor."""
    return type(tensor) in _PLAIN_TENSOR_TYPES and tensor.layout is torch.strided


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
