"""Copies the training state to host memory, so that it can be written while training continues."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onsave.base.errors import OnsaveError
from onsave.checkpoints import ranks
from onsave.state.buffers import BufferPool, local_tensor
from onsave.state.pending import DeferredWrite, PendingCheckpoint

_IMMUTABLE = (str, int, float, bool, type(None))
_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, DTensor)


class Snapshot:
    """Replaces the tensors in `writes` with copies, in two stages.

    `reserve`, `gather` and `start` run on the training thread, in this order. Only `gather` has collectives. `start`
    copies the tensors that may change at any time, and `finish` the rest.
    """

    def __init__(self, writes: list[DeferredWrite], buffers: BufferPool) -> None:
        self._writes, self._buffers = writes, buffers
        # All by the original's id, so that tied weights stay tied.
        self._local: dict[int, torch.Tensor] = {}
        self._to_gather: dict[int, torch.Tensor] = {}
        self._copies: dict[int, torch.Tensor] = {}
        self._gathered: dict[int, torch.Tensor | None] = {}
        self._early: dict[int, torch.Tensor] = {}  # for `start` to copy
        self._late: dict[int, tuple[torch.Tensor, int]] = {}  # for `finish` to copy: each tensor and its version
        self._devices: set[torch.device] = set()  # of the gathered tensors
        for deferred in writes:
            found = self._to_gather if deferred.gather else self._local
            deferred.state = map_tensors(deferred.state, partial(_remember, found))

    def missing_bytes(self) -> int:
        """How much more memory the copies need on this rank."""
        return self._buffers.missing_bytes([*filter(fits_a_buffer, self._local.values()), *self._gathered_shapes()])

    def reserve(self, stable: set[int]) -> None:
        """Allocate the buffers. `stable` has the ids of the tensors that change only in an optimizer step."""
        for key, tensor in self._local.items():
            if key in stable and fits_a_buffer(tensor):
                self._late[key] = tensor, tensor._version
            else:
                self._early[key] = tensor
        self._buffers.reserve([*filter(fits_a_buffer, self._early.values()), *self._gathered_shapes()])

    def gather(self, checkpoint: PendingCheckpoint, *, into_buffers: bool) -> None:
        """Gather sharded tensors on rank 0. Call on every rank. After an error, rank 0 still joins the collectives."""
        for key, tensor in self._to_gather.items():
            with ranks.in_collectives("the checkpoint's tensors were gathered"):
                full = full_tensor(tensor)
            self._devices.add(full.device)
            self._gathered[key] = None
            if ranks.is_main() and not checkpoint.has_failed:
                with checkpoint.defer_errors():
                    self._gathered[key] = self._buffers.copy(full) if into_buffers else full.cpu()

    def start(self) -> None:
        for key, tensor in self._early.items():
            self._copies[key] = self._buffers.copy(tensor) if fits_a_buffer(tensor) else copy.deepcopy(tensor)
        devices = self._devices | {local_tensor(tensor).device for tensor in self._local.values()}
        gpus = [device for device in devices if device.type == "cuda"]
        self._ready = {device: torch.cuda.current_stream(device).record_event() for device in gpus}

    def finish(self) -> None:
        """Copy the remaining tensors. Call on any thread, before the next optimizer step."""
        self._buffers.reserve(tensor for tensor, _ in self._late.values())
        with self._side_streams():
            self._copies |= {key: self._buffers.copy(tensor) for key, (tensor, _) in self._late.items()}
        if any(tensor._version != version for tensor, version in self._late.values()):
            raise OnsaveError(
                "the weights were changed outside an optimizer step while they were being copied. "
                "Wait for the save before changing them, or leave out async_checkpoint."
            )
        self._replace_tensors(self._copies)

    def keep_originals(self) -> None:
        """Write the original tensors. Call this instead of `start` and `finish` if the copies do not fit in memory."""
        self._replace_tensors(self._local)

    def _replace_tensors(self, local: dict[int, torch.Tensor]) -> None:
        for deferred in self._writes:
            copies = self._gathered if deferred.gather else local
            deferred.state = map_tensors(deferred.state, lambda tensor: copies[id(tensor)])  # noqa: B023 (used at once)

    def _gathered_shapes(self) -> list[torch.Tensor]:
        """Tensors without data, of the whole shapes that this rank will hold."""
        tensors = self._to_gather.values() if ranks.is_main() else ()
        return [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors]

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


def _remember(found: dict[int, torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    found[id(tensor)] = tensor
    return tensor


def fits_a_buffer(tensor: torch.Tensor) -> bool:
    """Whether a buffer can hold a copy of the tensor. False for a quantized or sparse one."""
    return type(tensor) in _PLAIN_TENSOR_TYPES and tensor.layout is torch.strided


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The full tensor of a sharded one. Call on every rank."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        if tensor.device.type != (device := tensor.device_mesh.device_type):  # offloaded: NCCL cannot gather on the CPU
            tensor = tensor.to(device)
        return tensor.full_tensor()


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
