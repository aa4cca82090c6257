"""Saves the weights that a schedule-free optimizer gives for evaluation, which are an average over the steps.

While it trains, the model holds other weights, and a checkpoint keeps those so that a resume is exact. The averaged
ones are a second save in the same checkpoint, and export prefers them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from onsave.checkpoints import ranks
from onsave.checkpoints.layout import AVERAGED_WEIGHTS, DCP_WEIGHTS, WEIGHTS
from onsave.state import live


def schedule_free(optimizer: Any) -> Any:
    """The schedule-free optimizer, inside any wrappers of accelerate and DeepSpeed. None for other optimizers."""
    inner = vars(optimizer).get("optimizer") if optimizer is not None else None
    if inner is not None and (found := schedule_free(inner)):
        return found
    return optimizer if hasattr(optimizer, "eval") and _modes(optimizer) else None


def has_averaged_weights(optimizer: Any) -> bool:
    """Whether the optimizer is schedule-free and in train mode, in which the model's weights are not averaged."""
    return (found := schedule_free(optimizer)) is not None and any(_modes(found))


@contextmanager
def averaged_weights(optimizer: Any) -> Iterator[None]:
    """Put the averaged weights into the model until the block ends.

    `optimizer.train()` gets the training weights back only up to rounding, so they are restored from a copy.
    """
    optimizer = schedule_free(optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    copies = [_local(parameter).to("cpu", copy=True) for parameter in parameters]
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        for parameter, copy in zip(parameters, copies, strict=True):
            _local(parameter).copy_(copy)


def save_for_loop(checkpoint: Path, model: torch.nn.Module, optimizer: Any) -> None:
    """Save the averaged weights of a loop without a Trainer. Call on every rank. Does nothing for other optimizers."""
    if not has_averaged_weights(optimizer):
        return
    folder, inner = checkpoint / AVERAGED_WEIGHTS, live.unwrap(model)
    if live.is_sharded(model):
        with ranks.in_collectives("the averaged weights were saved"), averaged_weights(optimizer):
            dcp.save({"model": live.sharded_weights(model)}, checkpoint_id=folder / DCP_WEIGHTS)
        return
    with averaged_weights(optimizer):
        if ranks.is_main() and hasattr(inner, "save_pretrained"):
            inner.save_pretrained(folder)
        elif ranks.is_main():
            folder.mkdir(parents=True)
            state = {name: value.detach().clone().contiguous() for name, value in live.model_state(model).items()}
            save_file(state, folder / WEIGHTS, metadata={"format": "pt"})


def _modes(optimizer: Any) -> list[bool]:
    """Its `train_mode` flags: one for each group, or one for a wrapper around another optimizer."""
    holders = [vars(optimizer), *getattr(optimizer, "param_groups", ())]
    return [holder["train_mode"] for holder in holders if "train_mode" in holder]


def _local(parameter: torch.Tensor) -> torch.Tensor:
    return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()
