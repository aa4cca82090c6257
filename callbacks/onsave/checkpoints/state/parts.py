"""Which tensors go into a checkpoint, and how each lot is written."""

from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from onsave.checkpoints.layout import DCP_OPTIMIZER, DCP_WEIGHTS, WEIGHTS
from onsave.checkpoints.state import live, names
from onsave.checkpoints.state.draft import Draft, Part


def add_sharded(draft: Draft, model: torch.nn.Module, optimizer: Any) -> None:
    """On every rank."""
    draft.add_shards(DCP_WEIGHTS, {"model": live.sharded_weights(model)})
    if optimizer is not None:
        draft.add_shards(DCP_OPTIMIZER, {"optimizer": live.named_optimizer_state(model, optimizer)})


def add_gathered(draft: Draft, model: torch.nn.Module, optimizer: Any) -> None:
    """On every rank. The two files of FSDP's FULL_STATE_DICT."""
    weights = live.model_state(model)
    if live.adapters_of(model):
        weights = {name: value for name, value in weights.items() if live.is_trained(value)}
    draft.add_file(names.GATHERED_WEIGHTS, weights, gather=True)
    draft.add_file(names.GATHERED_OPTIMIZER, live.named_optimizer_state(model, optimizer), gather=True)


def add_plain_weights(draft: Draft, model: torch.nn.Module) -> None:
    """On rank 0."""
    model = live.unwrap(model)
    if not isinstance(model, PreTrainedModel) and not hasattr(model, "active_peft_config"):
        draft.parts.append(Part(live.model_state(model), lambda state: _save_module(state, draft)))
    elif _saves_given_state(model):
        draft.parts.append(
            Part(live.model_state(model), lambda state: model.save_pretrained(draft.folder, state_dict=state))
        )
    else:
        model.save_pretrained(draft.folder)


def add_plain_optimizer(draft: Draft, optimizer: Any) -> None:
    """On rank 0."""
    draft.add_file(names.OPTIMIZER, optimizer.state_dict())


def _saves_given_state(model: torch.nn.Module) -> bool:
    """PEFT, quantized and offloaded models read their live tensors whatever they are given, so they cannot wait."""
    return (
        type(model).save_pretrained is PreTrainedModel.save_pretrained
        and not live.adapters_of(model)
        and getattr(model, "hf_quantizer", None) is None
        and not any(parameter.is_meta for parameter in model.parameters())
    )


def _save_module(state: live.State, draft: Draft) -> None:
    """safetensors refuses tensors that share memory, so each but the first is saved from a copy."""
    seen: set[int] = set()
    tensors = {}
    for name, tensor in state.items():
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.detach().clone() if address in seen else tensor.detach()).contiguous()
        seen.add(address)
    save_file(tensors, draft.folder / WEIGHTS, metadata={"format": "pt"})
