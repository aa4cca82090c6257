"""Learns which tensors change only in an optimizer step. Those can be copied while the next step runs."""

from collections.abc import Iterator
from typing import Any

import torch

from onsave.checkpoints.state import live


class Watch:
    """torch counts the in-place changes of each tensor, so a parameter that the forward pass changes shows itself."""

    def __init__(self, model: torch.nn.Module, optimizer: Any) -> None:
        self._optimizer = optimizer
        state = {id(value): value for value in live.model_state(model).values()}
        self._parameters = [value for value in state.values() if isinstance(value, torch.nn.Parameter)]
        self._steady: dict[int, torch.Tensor] = {}
        self._restless: set[int] = set()
        self.after_step()

    def before_step(self) -> None:
        for tensor, version in self._versions:
            if tensor._version != version:
                self._restless.add(id(tensor))
                self._steady.pop(id(tensor), None)
            elif id(tensor) not in self._restless:
                self._steady[id(tensor)] = tensor

    def after_step(self) -> None:
        self._versions = [(parameter, parameter._version) for parameter in self._parameters]

    def steady(self) -> set[int]:
        """The ids of the tensors that may be copied late."""
        return {*self._steady, *map(id, self.optimizer_tensors())} if self._steady else set()

    def optimizer_tensors(self) -> Iterator[torch.Tensor]:
        for slots in self._optimizer.state.values():
            if isinstance(slots, dict):
                yield from (value for value in slots.values() if isinstance(value, torch.Tensor))

    def trained_tensors(self) -> list[torch.Tensor]:
        return [*(parameter for parameter in self._parameters if parameter.requires_grad), *self.optimizer_tensors()]
