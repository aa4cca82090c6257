"""The state that the Trainer's checkpoints lack. `auto_resume` adds it as one JSON file, and one file for each rank."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onsave.base import versions
from onsave.base.errors import BadInput
from onsave.base.files import read_json, write_json
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.formats.with_torch import load_file
from onsave.state import live
from onsave.state.shards import copy_local_part
from onsave.state.snapshot import full_tensor


@dataclass
class Supplement:
    """The extra state of one checkpoint. It is empty for a checkpoint that was saved without `auto_resume`."""

    common: dict[str, Any] = field(default_factory=dict)  # JSON, from rank 0
    own: dict[str, Any] = field(default_factory=dict)  # this rank's; on another number of ranks, rank 0's
    # By model and parameter name. Whole tensors, except this rank's flat shards under FSDP1 and ZeRO-3.
    parameters: dict[str, live.State] = field(default_factory=dict)


def write_supplement(
    folder: Path, common: dict[str, Any], own: dict[str, Any], models: Mapping[str, tuple[Any, Iterable[str]]]
) -> None:
    """Write the extra state. Call on every rank. `models` gives each model with the names of its parameters to save."""
    whole: dict[str, live.State] = {label: {} for label in models}
    shards: dict[str, live.State] = {label: {} for label in models}
    for label, (model, names) in models.items():
        parameters, is_fsdp1 = live.named_parameters(model), live.is_fsdp1(model)
        for name in names:
            value = parameters[name]
            if is_fsdp1 or hasattr(value, "ds_tensor"):
                shard: Any = getattr(value, "ds_tensor", value)
                shards[label][name] = shard.detach().to("cpu", copy=True)
                continue
            with ranks.in_collectives(f"{name} was gathered"):
                value = full_tensor(value)
                if ranks.is_main():
                    whole[label][name] = value.detach().to("cpu", copy=True)  # a view is saved with its whole base
    content = {"format": versions.RANK_STATE, "own": own, "whole": whole, "shards": shards}
    path = folder / layout.supplement_file(ranks.rank(), ranks.world_size())
    path.unlink(missing_ok=True)  # an earlier save of this step may be pinned
    torch.save(content, path)
    if ranks.is_main():
        write_json(
            folder / layout.SUPPLEMENT, {"world_size": ranks.world_size(), **common}, versions.RESUME, durable=False
        )


def read_supplement(folder: Path) -> Supplement:
    """Read the extra state. Its tensors are memory-mapped, so copy those that you keep."""
    if not (folder / layout.SUPPLEMENT).exists():
        return Supplement()
    common = read_json(folder / layout.SUPPLEMENT, versions.RESUME)
    saved_by = common["world_size"]
    rank = ranks.rank() if saved_by == ranks.world_size() else 0
    first, own = (load_file(folder / layout.supplement_file(each, saved_by)) for each in (0, rank))
    parameters = {label: whole | own["shards"][label] for label, whole in first["whole"].items()}
    return Supplement(common, own["own"], parameters)


def restore_parameters(model: torch.nn.Module, saved: live.State, folder: Path) -> None:
    """Copy saved parameters into a model. `saved` is that model's entry in `Supplement.parameters`."""
    parameters = live.named_parameters(model)
    for name, value in saved.items():
        target = getattr(parameters.get(name), "ds_tensor", parameters.get(name))
        if target is None or target.shape != value.shape:
            raise BadInput(
                f"{folder} holds {name} with the shape {list(value.shape)}, which does not fit this run. "
                "Use the model and the number of ranks that it was saved with, or another output folder."
            )
        copy_local_part(target, value)
