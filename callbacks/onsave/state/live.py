"""Reads the state of the model and optimizer in memory, under the names that checkpoints use, through any wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from warnings import catch_warnings

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from onsave.checkpoints.layout import unwrapped_name
from onsave.export.tracing import was_resized

State = dict[str, Any]


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside DDP and `torch.compile`."""
    while True:
        if isinstance(model, DataParallel | DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        else:
            return model


def unwrap_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer inside accelerate's, whose `step` would also update the gradient scaler."""
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def is_fsdp1(model: torch.nn.Module) -> bool:
    return any(isinstance(module, FullyShardedDataParallel) for module in model.modules())


def is_sharded(model: torch.nn.Module) -> bool:
    # FSDP2 holds plain parameters from a forward pass until the backward pass, so check the modules too.
    return (
        any(isinstance(parameter, DTensor) for parameter in model.parameters())
        or any(isinstance(module, torch.distributed.fsdp.FSDPModule) for module in model.modules())
        or is_fsdp1(model)
    )


def adapters_of(model: torch.nn.Module) -> list[str]:
    return list(getattr(unwrap(model), "peft_config", ()))


def model_state(model: torch.nn.Module) -> State:
    """This rank's shard of every parameter and buffer. These are the model's own tensors, except under FSDP1."""
    model = unwrap(model)
    with _sharded_if_fsdp1(model) as fsdp1:
        state = model.state_dict() if fsdp1 else model.state_dict(keep_vars=True)
    return {unwrapped_name(name): value for name, value in state.items()}


def named_parameters(model: torch.nn.Module) -> State:
    return {unwrapped_name(name): parameter for name, parameter in unwrap(model).named_parameters()}


def norm_statistics(model: torch.nn.Module) -> State:
    """BatchNorm's running statistics. They change even in a frozen model, and differ between ranks."""
    return {
        unwrapped_name(f"{prefix}.{name}"): buffer
        for prefix, module in unwrap(model).named_modules()
        if getattr(module, "track_running_stats", False)
        for name, buffer in module.named_buffers(recurse=False)
    }


def trained_outside_adapters(model: torch.nn.Module, *, only_active: bool) -> list[str]:
    """The trained parameters that saving the adapters loses. Under FSDP the Trainer saves `only_active`.

    These are weights that the script unfroze, and those of PEFT methods that save a computed or pruned form.
    """
    model = unwrap(model)
    if not (hasattr(type(model), "save_pretrained") or is_fsdp1(model)) or not adapters_of(model):
        return []
    state = model_state(model)
    adapters = [active_adapter(model)] if only_active else adapters_of(model)
    saved = {id(value) for adapter in adapters for value in adapter_state(model, state, adapter).values()}
    trained = [name for name, parameter in named_parameters(model).items() if parameter.requires_grad and name in state]
    if not saved <= set(map(id, state.values())):
        return trained
    return [name for name in trained if id(state[name]) not in saved]


def active_adapter(model: torch.nn.Module) -> str:
    active = model.active_adapters
    return (active() if callable(active) else active)[0]


def local_buffers(model: torch.nn.Module) -> State:
    """Buffers that can differ between ranks, such as BatchNorm's statistics. The saved weights have one rank's only."""
    return {
        unwrapped_name(f"{prefix}.{name}"): buffer
        for prefix, module in unwrap(model).named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and not isinstance(buffer, DTensor)
    }


def adapter_state(model: torch.nn.Module, state: State, adapter: str, *, embeddings: bool = False) -> State:
    """The part of `state` that PEFT saves for an adapter, under PEFT's names.

    PEFT adds the `embeddings` if they were resized, or have an adapter layer.
    """
    from peft import get_peft_model_state_dict

    # PEFT would gather sharded tensors, so give it the local shards and map its selection back.
    local = {name: value.to_local() if isinstance(value, DTensor) else value for name, value in state.items()}
    originals = {id(local[name]): value for name, value in state.items()}
    # "auto" would ask the Hub whether the vocabulary has changed.
    embeddings = embeddings and hasattr(unwrap(model), "get_input_embeddings")
    select = partial(get_peft_model_state_dict, unwrap(model), adapter_name=adapter, save_embedding_layers=embeddings)
    selected = select(state_dict=local)
    if all(id(value) in originals for value in selected.values()):
        return {name: originals[id(value)] for name, value in selected.items()}
    return select(state_dict=state)  # this PEFT method saves computed tensors, which cannot be mapped back


def sharded_weights(model: torch.nn.Module) -> State:
    """The weights to save as shards. For a PEFT model, only the adapter and the other trained parameters."""
    state = model_state(model)
    if not hasattr(unwrap(model), "active_peft_config"):
        return state
    adapter = adapter_state(model, state, unwrap(model).active_adapter, embeddings=was_resized(unwrap(model)))
    taken = set(map(id, adapter.values()))
    embeddings = _wrapped_embeddings(model)
    return adapter | {
        name: value
        for name, value in state.items()
        if id(value) not in taken and (is_trained(value) or id(value) in embeddings)
    }


def named_optimizer_state(model: torch.nn.Module, optimizer: Any) -> State:
    """The optimizer's state by parameter name. torch's own function would take a step on an unused optimizer."""
    model, optimizer = unwrap(model), unwrap_optimizer(optimizer)
    with _sharded_if_fsdp1(model) as fsdp1:
        if fsdp1:
            return FullyShardedDataParallel.optim_state_dict(model, optimizer)
    name_of = {id(parameter): unwrapped_name(name) for name, parameter in model.named_parameters()}
    order = [name_of[id(parameter)] for group in optimizer.param_groups for parameter in group["params"]]
    return keyed_by_name(optimizer.state_dict(), order)


def keyed_by_name(optimizer_state: State, order: list[str]) -> State:
    """Replace the parameter indices in an optimizer's state dict with the names in `order`."""
    groups = optimizer_state["param_groups"]
    return {
        "state": {order[position]: slots for position, slots in optimizer_state["state"].items()},
        "param_groups": [{**group, "params": [order[position] for position in group["params"]]} for group in groups],
    }


def is_trained(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and value.requires_grad


def _wrapped_embeddings(model: torch.nn.Module) -> set[int]:
    """The ids of the embedding weights that have a LoRA layer. PEFT saves those weights with the adapter."""
    getters = [getattr(unwrap(model), f"get_{end}_embeddings", None) for end in ("input", "output")]
    layers = [get() for get in getters if get]
    return {id(layer.base_layer.weight) for layer in layers if hasattr(layer, "lora_A")}


@contextmanager
def _sharded_if_fsdp1(model: torch.nn.Module) -> Iterator[bool]:
    if not is_fsdp1(model):
        yield False
        return
    with (
        catch_warnings(action="ignore", category=FutureWarning),
        FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT),
    ):
        yield True
