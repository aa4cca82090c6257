"""Adds the weights, the optimizer state and the tokenizer to a pending checkpoint."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from onsave.base.files import files_in
from onsave.checkpoints import layout
from onsave.checkpoints.layout import DCP_OPTIMIZER, DCP_WEIGHTS, WEIGHTS
from onsave.state import live
from onsave.state.pending import DeferredWrite, PendingCheckpoint


def add_sharded(checkpoint: PendingCheckpoint, model: torch.nn.Module, optimizer: Any) -> None:
    """Add the two shard folders of FSDP's SHARDED_STATE_DICT. Call on every rank."""
    checkpoint.add_shards(DCP_WEIGHTS, {"model": live.sharded_weights(model)})
    if optimizer is not None:
        checkpoint.add_shards(DCP_OPTIMIZER, {"optimizer": live.named_optimizer_state(model, optimizer)})


def add_gathered(checkpoint: PendingCheckpoint, model: torch.nn.Module, optimizer: Any) -> None:
    """Add the two files of FSDP's FULL_STATE_DICT. Call on every rank."""
    weights = live.model_state(model)
    if live.adapters_of(model):
        weights = {name: value for name, value in weights.items() if live.is_trained(value)}
    checkpoint.add_file(layout.GATHERED_WEIGHTS, weights, gather=True)
    checkpoint.add_file(layout.GATHERED_OPTIMIZER, live.named_optimizer_state(model, optimizer), gather=True)


def add_plain_weights(checkpoint: PendingCheckpoint, model: torch.nn.Module) -> None:
    """Add the weights of a model that is not sharded. Call on rank 0."""
    model = live.unwrap(model)
    if not isinstance(model, PreTrainedModel) and not hasattr(model, "active_peft_config"):
        checkpoint.writes.append(DeferredWrite(live.model_state(model), lambda state: _save_module(state, checkpoint)))
    elif _can_defer_save(model) and not any(map(_is_offloaded, (state := live.model_state(model)).values())):
        write = DeferredWrite(state, lambda state: model.save_pretrained(checkpoint.folder, state_dict=state))
        checkpoint.writes.append(write)
    else:
        model.save_pretrained(checkpoint.folder)


def add_plain_optimizer(checkpoint: PendingCheckpoint, optimizer: Any) -> None:
    """Add the optimizer state of a model that is not sharded. Call on rank 0."""
    checkpoint.add_file(layout.OPTIMIZER, optimizer.state_dict())


def _can_defer_save(model: torch.nn.Module) -> bool:
    """Whether `save_pretrained` can be deferred. PEFT, quantized and offloaded models read their own tensors in it."""
    return (
        type(model).save_pretrained is PreTrainedModel.save_pretrained
        and not live.adapters_of(model)
        and getattr(model, "hf_quantizer", None) is None
    )


def _is_offloaded(value: Any) -> bool:
    return getattr(value, "is_meta", False)


def _save_module(state: live.State, checkpoint: PendingCheckpoint) -> None:
    """Save a plain module's state. safetensors refuses tensors that share memory, so those are copied first."""
    seen: set[int] = set()
    tensors = {}
    for name, tensor in state.items():
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.detach().clone() if address in seen else tensor.detach()).contiguous()
        seen.add(address)
    save_file(tensors, checkpoint.folder / WEIGHTS, metadata={"format": "pt"})


class ProcessorFiles:
    """Caches the files of a tokenizer or processor: serializing a large vocabulary takes a tenth of a second."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._signature: tuple[Any, ...] | None = None

    def write(self, processor: Any, folder: Path) -> None:
        tokenizer = getattr(processor, "tokenizer", processor)
        features = ("chat_template", "special_tokens_map", "added_tokens_decoder", "padding_side", "model_max_length")
        signature = (id(processor), *(repr(getattr(tokenizer, name, None)) for name in features))
        if signature != self._signature:
            with TemporaryDirectory() as scratch:
                processor.save_pretrained(scratch)
                self._files = {name: path.read_bytes() for name, path in files_in(Path(scratch)).items()}
            self._signature = signature
        for name, content in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
