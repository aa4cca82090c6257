"""Restores a model's weights from any layout but DeepSpeed's: all of them, or it raises."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from onsave.base.errors import BadInput
from onsave.checkpoints.layout import ADAPTER_PREFIX, ADAPTER_WEIGHTS, DCP_WEIGHTS, is_weights_file
from onsave.checkpoints.state import live, names
from onsave.checkpoints.state.disk_names import Read, live_tensors
from onsave.checkpoints.state.reading import Shards, fill, load_file


def restore_weights(model: torch.nn.Module, folder: Path) -> None:
    """On every rank."""
    model = live.unwrap(model)
    state = live.model_state(model)
    filling = _Filling(model, state, folder)
    adapters = live.adapters_of(model)
    if (folder / DCP_WEIGHTS).is_dir():
        filling.from_shards(Shards(folder / DCP_WEIGHTS), _active(model) if adapters else None)
    elif adapters and any(folder.glob(f"**/{ADAPTER_WEIGHTS}")):
        for adapter in adapters:
            own = folder / adapter if (folder / adapter).is_dir() else folder
            filling.from_tensors(_read(own, None, state), adapter)
    elif (folder / names.GATHERED_WEIGHTS).exists():
        filling.from_tensors(load_file(folder / names.GATHERED_WEIGHTS).items(), _active(model) if adapters else None)
    else:
        filling.from_tensors(_read(folder, model, state), None)
    filling.finish()


def mismatch(folder: Path, detail: str) -> BadInput:
    return BadInput(
        f"{folder} does not fit this run: {detail}. "
        "Use the model and optimizer that it was saved with, or another output folder."
    )


def some(found: Iterable[str]) -> str:
    first, *others = sorted(found)
    return f"{first} and {len(others)} more" if others else first


class _Filling:
    """Copies saved tensors into a model's state, and keeps count."""

    def __init__(self, model: torch.nn.Module, state: live.State, folder: Path) -> None:
        self._model, self._state, self._folder = model, state, folder
        self._filled: set[int] = set()
        self._adapters: dict[str, live.State] = {}

    def from_shards(self, shards: Shards, adapter: str | None) -> None:
        targets = self._targets(adapter)
        wanted = {key: self._claim(targets, key.removeprefix("model."), shards.shape(key)) for key in shards.entries}
        shards.read_into(wanted)
        self._state |= {key.removeprefix("model."): wanted[key] for key in wanted if shards.shape(key) is None}

    def from_tensors(self, saved: Iterable[tuple[str, Any]], adapter: str | None) -> None:
        targets = self._targets(adapter)
        for name, value in saved:
            target = self._claim(targets, name, getattr(value, "shape", None))
            if isinstance(value, torch.Tensor):
                fill(target, value)
            else:
                self._state[name] = value

    def finish(self) -> None:
        if missing := [name for name, value in self._needed() if self._lacks(value)]:
            raise mismatch(self._folder, f"it lacks {some(missing)}")
        # The state need not be the live tensors themselves: FSDP1, hooks and some PEFT methods hand out copies.
        if not self._adapters or live.is_fsdp1(self._model):
            set_model_state_dict(self._model, self._state, options=StateDictOptions(strict=False))
        for adapter, tensors in self._copied_adapters().items():
            from peft import set_peft_model_state_dict

            set_peft_model_state_dict(self._model, tensors, adapter)

    def _targets(self, adapter: str | None) -> live.State:
        if adapter is None:
            return dict(self._state)
        tensors = self._adapters[adapter] = live.adapter_state(self._model, self._state, adapter)
        return self._state | {ADAPTER_PREFIX + name: value for name, value in tensors.items()} | tensors

    def _claim(self, targets: live.State, name: str, shape: torch.Size | None) -> Any:
        if name not in targets:
            raise mismatch(self._folder, f"it holds {name}, which the model does not have")
        if shape is not None and shape != targets[name].shape:
            raise mismatch(self._folder, f"{name} is {list(shape)} there and {list(targets[name].shape)} here")
        self._filled.add(id(targets[name]))
        return targets[name]

    def _lacks(self, value: Any) -> bool:
        return id(value) not in self._filled  # tied weights are one object, saved under one of their names

    def _needed(self) -> Iterator[tuple[str, Any]]:
        if not self._adapters:
            unsaved = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
            yield from ((name, value) for name, value in self._state.items() if name not in unsaved)
            return
        for tensors in self._adapters.values():
            yield from tensors.items()
        if not self._copied_adapters():
            yield from ((name, value) for name, value in self._state.items() if live.is_trained(value))

    def _copied_adapters(self) -> dict[str, live.State]:
        own = set(map(id, self._state.values()))
        return {name: tensors for name, tensors in self._adapters.items() if not own >= set(map(id, tensors.values()))}


def _active(model: torch.nn.Module) -> str:
    active = model.active_adapters
    return (active() if callable(active) else active)[0]


def _read(folder: Path, model: torch.nn.Module | None, state: live.State) -> Iterator[tuple[str, Any]]:
    """The folder's safetensors. With a model, they are converted to its live names."""
    saved: dict[str, Read] = {}
    with ExitStack() as files:
        for path in sorted(folder.glob("*.safetensors")):
            if is_weights_file(path.name):
                file = files.enter_context(safe_open(path, "pt"))
                saved |= {name: partial(file.get_tensor, name) for name in list(file.keys())}
        yield from live_tensors(model, saved, state)
