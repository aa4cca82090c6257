"""Restores an optimizer from any layout but DeepSpeed's, on any number of ranks."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from onsave.checkpoints.layout import DCP_OPTIMIZER
from onsave.checkpoints.state import live, names
from onsave.checkpoints.state.reading import Shards, fill, load_copy, load_file
from onsave.checkpoints.state.weights import mismatch, some


def restore_optimizer(model: torch.nn.Module, optimizer: Any, folder: Path) -> None:
    """On every rank."""
    model, optimizer = live.unwrap(model), live.unwrap_optimizer(optimizer)
    if not any((folder / name).exists() for name in (DCP_OPTIMIZER, names.GATHERED_OPTIMIZER, names.OPTIMIZER)):
        raise mismatch(folder, "it holds no optimizer state")
    if not (folder / DCP_OPTIMIZER).is_dir() and (folder / names.OPTIMIZER).exists() and not live.is_sharded(model):
        saved = load_copy(folder / names.OPTIMIZER)
        _check_groups(saved, optimizer.param_groups, folder)
        optimizer.load_state_dict(saved)
        return
    # An unused optimizer has no state to show how it is sharded. torch makes one, if it finds no gradients.
    optimizer.zero_grad(set_to_none=True)
    template = get_optimizer_state_dict(model, optimizer)
    saved = _from_shards(folder, template) if (folder / DCP_OPTIMIZER).is_dir() else _from_file(folder, template)
    _check_groups(saved, template["param_groups"], folder)
    for there, here in zip(saved["param_groups"], template["param_groups"], strict=True):
        if differing := set(there["params"]) ^ set(here["params"]):
            raise mismatch(folder, f"the optimizers differ in {some(differing)}")
    # Not strict: a parameter that never had a gradient has no state, and must go on without one.
    set_optimizer_state_dict(model, optimizer, {"state": {}, **saved}, options=StateDictOptions(strict=False))


def _check_groups(saved: live.State, groups: list[live.State], folder: Path) -> None:
    there, here = ([len(group["params"]) for group in each] for each in (saved["param_groups"], groups))
    if there != here:
        raise mismatch(folder, f"its optimizer has groups of {there} parameters, and this one of {here}")


def _from_shards(folder: Path, template: live.State) -> live.State:
    shards = Shards(folder / DCP_OPTIMIZER)
    like, _ = flatten_state_dict({"optimizer": template})
    flat: live.State = dict.fromkeys(shards.entries)
    for name, entry in shards.entries.items():
        if shards.shape(name) is not None:
            flat[name] = _target(like.get(name), entry.size, entry.properties.dtype)
    shards.read_into(flat)
    return unflatten_state_dict(flat, shards.paths)["optimizer"]


def _from_file(folder: Path, template: live.State) -> live.State:
    if (folder / names.GATHERED_OPTIMIZER).exists():
        saved = load_file(folder / names.GATHERED_OPTIMIZER)
    else:
        saved = load_file(folder / names.OPTIMIZER)
        _check_groups(saved, template["param_groups"], folder)
        saved = live.by_name(saved, [name for group in template["param_groups"] for name in group["params"]])
    like, _ = flatten_state_dict(template)
    flat, paths = flatten_state_dict(saved)
    for name, value in flat.items():
        if isinstance(value, torch.Tensor):
            flat[name] = _target(like.get(name), value.shape, value.dtype)
            fill(flat[name], value)
    return unflatten_state_dict(flat, paths)


def _target(like: Any, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return like if isinstance(like, torch.Tensor) and like.shape == shape else torch.empty(shape, dtype=dtype)
