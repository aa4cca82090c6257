"""Builds a `TensorMapping` by tracing the save code of transformers or PEFT on a model on the meta device.

There is no code here for any one architecture. Where the libraries only rename and slice, the mapping says which
elements go where, so export needs neither them nor torch.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from onsave.base import compat
from onsave.checkpoints.formats.lazy_tensor import FROM_TORCH, torch_name
from onsave.checkpoints.layout import ADAPTER_PREFIX
from onsave.export.mapping import SavedTensor, TensorMapping

State = dict[str, torch.Tensor]


def trace_mapping(model: nn.Module) -> TensorMapping:
    """The mapping from live to saved tensors, for a model on the meta device."""
    state = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    adapter = has_adapter(model)
    full_model = isinstance(model, PreTrainedModel) and not adapter
    tied = _tied_names(model, state) if full_model else {}
    saved = {name: torch.empty_like(value) for name, value in state.items() if name not in tied}
    optional: set[str] = set()
    with _SourceTracker(saved) as tracker, warnings.catch_warnings(action="ignore"):
        if adapter:
            saved, optional = _as_adapter(model, saved)
        elif full_model:
            saved = compat.saved_form(model, saved)
    float32_under = _float32_rule(model) if full_model else lambda sources: []
    outputs = {}
    for name, tensor in saved.items():
        sources, start = tracker.origin(tensor)
        outputs[name] = SavedTensor(
            dtype=FROM_TORCH[torch_name(tensor.dtype)],
            shape=list(tensor.shape),
            sources=sources,
            start=start,
            float32_under=float32_under(sources),
            optional=name in optional,
        )
    used = getattr(model, "_weight_conversions", None)
    return TensorMapping(
        live={name: list(tensor.shape) for name, tensor in state.items()},
        outputs=outputs,
        tied=tied,
        conversions=None if used is None else [conversion_id(conversion) for conversion in used],
        adapter=adapter,
    )


def saved_parts(model: PreTrainedModel, state: State) -> dict[str, list[tuple[str, torch.Size, int]]]:
    """Where the files of a full model hold each tensor of `state`: the saved name, the shape and the first element.

    A tensor that is saved in a computed form, such as transposed, has no parts.
    """
    given = {name: torch.empty_like(value) for name, value in state.items()}
    with _SourceTracker(given) as tracker, warnings.catch_warnings(action="ignore"):
        saved = compat.saved_form(model, given)
    parts: dict[str, list[tuple[str, torch.Size, int]]] = {name: [] for name in state}
    for name, tensor in saved.items():
        sources, start = tracker.origin(tensor)
        if start is not None:
            parts[sources[0]].append((name, tensor.shape, start))
    return parts


def has_adapter(model: nn.Module) -> bool:
    return _is_peft_model(model) or bool(getattr(model, "_hf_peft_config_loaded", False))


def base_of(model: nn.Module) -> nn.Module:
    """The model that a PeftModel wraps. Any other model is its own base."""
    return model.get_base_model() if _is_peft_model(model) else model


def active_adapters(model: nn.Module) -> list[str]:
    return list(model.active_adapters if _is_peft_model(model) else model.active_adapters())


def adapter_name(model: nn.Module) -> str:
    """The adapter that is published."""
    return active_adapters(model)[0]


def conversion_id(conversion: Any) -> str:
    """Identifies one of transformers' weight conversions. Templates store this text."""
    return f"{compat.conversion_scope(conversion)}: {conversion.source_patterns} -> {conversion.target_patterns}"


def _is_peft_model(model: nn.Module) -> bool:
    return any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)  # peft may not be installed


def _tied_names(model: PreTrainedModel, state: State) -> dict[str, str]:
    kept = set(compat.without_tied_copies(model, state))
    owners = {_storage_id(state[name]): name for name in kept}
    return {name: owners[_storage_id(tensor)] for name, tensor in state.items() if name not in kept}


def was_resized(model: nn.Module) -> bool:
    """Whether a PEFT model's vocabulary differs from its base model's. Then a revision needs the embeddings."""
    try:
        config = model.get_base_model().config
        if not config.name_or_path:
            return False
        stored = type(config).from_pretrained(config.name_or_path, local_files_only=True)
        return bool(stored.get_text_config().vocab_size != config.get_text_config().vocab_size)
    except (AttributeError, OSError, ValueError):
        return False


def _as_adapter(model: nn.Module, state: State) -> tuple[State, set[str]]:
    """The tensors that PEFT saves, and the names of those that the base model has too."""
    from peft import get_peft_model_state_dict

    prefix = "" if _is_peft_model(model) else ADAPTER_PREFIX
    everything, trained = (
        get_peft_model_state_dict(model, dict(state), adapter_name(model), save_embedding_layers=embeddings)
        for embeddings in ("auto", False)
    )
    # PEFT leaves resized embeddings out while it cannot reach the Hub. Such a checkpoint must not be published.
    optional = set() if was_resized(model) else {prefix + name for name in everything if name not in trained}
    return {prefix + name: tensor for name, tensor in everything.items()}, optional


def _float32_rule(model: PreTrainedModel) -> Callable[[list[str]], list[str]]:
    """A function from a tensor's sources to the 16-bit dtypes under which `from_pretrained` keeps it in float32."""
    patterns = {name: compat.float32_patterns(model, getattr(torch, name)) for name in ("bfloat16", "float16")}
    return lambda sources: [
        FROM_TORCH[name]
        for name, kept in patterns.items()
        if any(re.search(pattern, source) for pattern in kept for source in sources)
    ]


def _storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _SourceTracker(TorchFunctionMode):
    """Records which of the given tensors each new tensor is computed from."""

    def __init__(self, given: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._given = {_storage_id(tensor): tensor for tensor in given.values()}
        self._sources = {_storage_id(tensor): {name} for name, tensor in given.items()}
        self._keep_alive: list[torch.Tensor] = []  # a new storage could get the address of a freed one

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Skip copies: a view keeps its offset in the source tensor.
        if function in (torch.Tensor.contiguous, torch.Tensor.clone, torch.Tensor.cpu):
            return args[0]
        if function is torch.Tensor.view and not isinstance(args[-1], torch.dtype):
            function = torch.Tensor.reshape
        result = function(*args, **(kwargs or {}))
        if made := _tensors_in(result):
            sources = set().union(*(self._sources.get(_storage_id(used), ()) for used in _tensors_in((args, kwargs))))
            for tensor in made:
                self._sources.setdefault(_storage_id(tensor), set()).update(sources)
            self._keep_alive += made
        return result

    def origin(self, tensor: torch.Tensor) -> tuple[list[str], int | None]:
        """The tensor's sources, and its first element if it is an unchanged, contiguous part of one source."""
        sources = sorted(self._sources.get(_storage_id(tensor), ()))
        given = self._given.get(_storage_id(tensor))
        unchanged = given is not None and given._version == 0 and given.dtype == tensor.dtype
        return sources, tensor.storage_offset() if unchanged and tensor.is_contiguous() else None


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
