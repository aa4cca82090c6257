"""A copy of the state as it was at one moment, most of which is made later."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onsave.base.errors import OnsaveError
from onsave.checkpoints import ranks
from onsave.checkpoints.background.buffers import Buffers, local
from onsave.checkpoints.state.draft import Part

_IMMUTABLE = (str, int, float, bool, type(None))
_ORDINARY = (torch.Tensor, torch.nn.Parameter, DTensor)


class Snapshot:
    """Made on the training thread, which copies only what could change before the next optimizer step."""

    def __init__(self, parts: list[Part], buffers: Buffers, steady: set[int]) -> None:
        self._parts, self._buffers, self._steady = parts, buffers, steady
        self._copies: dict[int, torch.Tensor] = {}  # by the original's id, so that tied weights stay tied
        self._late: dict[int, tuple[torch.Tensor, int]] = {}
        self._devices: set[torch.device] = set()
        originals = [part.state for part in parts]  # alive until the end, or their ids could be used again
        for part, state in zip(parts, originals, strict=True):
            part.state = map_tensors(state, self._gather if part.gather else self._copy_unless_steady)
        gpus = [device for device in self._devices if device.type == "cuda"]
        self._ready = {device: torch.cuda.current_stream(device).record_event() for device in gpus}

    def finish(self) -> None:
        """On any thread, before the next optimizer step."""
        with self._beside_training():
            copies = {key: self._buffers.copy(tensor) for key, (tensor, _) in self._late.items()}
        if any(tensor._version != version for tensor, version in self._late.values()):
            raise OnsaveError(
                "the weights were changed outside an optimizer step while they were being copied. "
                "Wait for the save before changing them, or leave out async_checkpoint."
            )
        for part in self._parts:
            part.state = map_tensors(part.state, lambda tensor: copies.get(id(tensor), tensor))

    def _copy_unless_steady(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) not in _ORDINARY or tensor.layout is not torch.strided:
            return copy.deepcopy(tensor)  # quantized or sparse: a buffer could not hold it as it is
        self._devices.add(local(tensor).device)
        if id(tensor) in self._steady:
            self._late[id(tensor)] = tensor, tensor._version
            return tensor
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = self._buffers.copy(tensor)
        return self._copies[id(tensor)]

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor | None:
        whole = gathered(tensor)
        self._devices.add(whole.device)
        return self._buffers.copy(whole) if ranks.is_main() else None

    @contextmanager
    def _beside_training(self) -> Iterator[None]:
        """Copy on side streams, behind the kernels that were queued before the save and beside those after it."""
        streams = [torch.cuda.Stream(device) for device in self._ready]
        with ExitStack() as stack:
            for stream in streams:
                stream.wait_event(self._ready[stream.device])
                stack.enter_context(torch.cuda.stream(stream))
            yield
        for stream in streams:
            stream.synchronize()


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """On every rank."""
    with torch.no_grad():
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def map_tensors(state: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of nested state that shares nothing with it but what `change` hands back."""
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
    """Each tensor once."""
    found: dict[int, torch.Tensor] = {}
    map_tensors(state, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())
