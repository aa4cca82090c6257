"""Makes a plan by watching transformers or PEFT prepare a model without values for saving.

Nothing here knows an architecture. Where the libraries only rename and slice, the plan says which elements go where,
and export needs neither them nor torch.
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

from onsave.checkpoints.dtypes import FROM_TORCH, torch_name
from onsave.checkpoints.export.plan import Output, Plan
from onsave.checkpoints.layout import ADAPTER_PREFIX

State = dict[str, torch.Tensor]


def plan_of(model: nn.Module) -> Plan:
    """`model` is on the meta device."""
    state = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    adapter = has_adapter(model)
    full_model = isinstance(model, PreTrainedModel) and not adapter
    tied = _tied(model, state) if full_model else {}
    saved = {name: torch.empty_like(value) for name, value in state.items() if name not in tied}
    optional: set[str] = set()
    with _Provenance(saved) as provenance, warnings.catch_warnings(action="ignore"):
        if adapter:
            saved, optional = _as_adapter(model, saved)
        elif full_model:
            saved = _as_full_model(model, saved)
    float32_under = _float32_rule(model) if full_model else lambda sources: []
    outputs = {}
    for name, tensor in saved.items():
        sources, start = provenance.of(tensor)
        outputs[name] = Output(
            dtype=FROM_TORCH[torch_name(tensor.dtype)],
            shape=list(tensor.shape),
            sources=sources,
            start=start,
            float32_under=float32_under(sources),
            optional=name in optional,
        )
    used = getattr(model, "_weight_conversions", None)
    return Plan(
        live={name: list(tensor.shape) for name, tensor in state.items()},
        outputs=outputs,
        tied=tied,
        conversions=None if used is None else [signature_of(conversion) for conversion in used],
        adapter=adapter,
    )


def has_adapter(model: nn.Module) -> bool:
    return _is_peft_model(model) or bool(getattr(model, "_hf_peft_config_loaded", False))


def adapter_name(model: nn.Module) -> str:
    """The adapter that is being trained."""
    return str(model.active_adapter if _is_peft_model(model) else model.active_adapters()[0])


def signature_of(conversion: Any) -> str:
    return f"{conversion.scope_prefix}: {conversion.source_patterns} -> {conversion.target_patterns}"


def _is_peft_model(model: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)  # peft may not be installed


def _tied(model: PreTrainedModel, state: State) -> dict[str, str]:
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    kept = remove_tied_weights_from_state_dict(dict(state), model)
    owners = {_storage_of(state[name]): name for name in kept}
    return {name: owners[_storage_of(tensor)] for name, tensor in state.items() if name not in kept}


def _as_full_model(model: PreTrainedModel, state: State) -> State:
    from transformers.core_model_loading import revert_weight_conversion

    ignored = model._keys_to_ignore_on_save or ()
    return dict(revert_weight_conversion(model, {name: value for name, value in state.items() if name not in ignored}))


def _as_adapter(model: nn.Module, state: State) -> tuple[State, set[str]]:
    from peft import get_peft_model_state_dict

    prefix = "" if _is_peft_model(model) else ADAPTER_PREFIX
    everything, trained = (
        get_peft_model_state_dict(model, dict(state), adapter_name(model), save_embedding_layers=embeddings)
        for embeddings in ("auto", False)
    )
    optional = {prefix + name for name in everything if name not in trained}
    return {prefix + name: tensor for name, tensor in everything.items()}, optional


def _float32_rule(model: PreTrainedModel) -> Callable[[list[str]], list[str]]:
    """Given the sources of a tensor, the half types in which `from_pretrained` would still load it as float32."""
    patterns = {name: model._get_dtype_plan(getattr(torch, name)) for name in ("bfloat16", "float16")}
    return lambda sources: [
        FROM_TORCH[name]
        for name, kept in patterns.items()
        if any(re.search(pattern.replace("*", ".*"), source) for pattern in kept for source in sources)
    ]


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Provenance(TorchFunctionMode):
    """Follows which of the given tensors each new tensor is made from."""

    def __init__(self, given: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._given = {_storage_of(tensor): tensor for tensor in given.values()}
        self._sources = {_storage_of(tensor): {name} for name, tensor in given.items()}
        self._alive: list[torch.Tensor] = []  # or the address of a freed storage could be used again

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Left as a view, a tensor still shows where in its source it lies.
        if function in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        if function is torch.Tensor.view and not isinstance(args[-1], torch.dtype):
            function = torch.Tensor.reshape
        result = function(*args, **(kwargs or {}))
        if made := _tensors_in(result):
            sources = set().union(*(self._sources.get(_storage_of(used), ()) for used in _tensors_in((args, kwargs))))
            for tensor in made:
                self._sources.setdefault(_storage_of(tensor), set()).update(sources)
            self._alive += made
        return result

    def of(self, tensor: torch.Tensor) -> tuple[list[str], int | None]:
        """Its sources, and where it starts in the only one if it is a plain run of that one's elements."""
        sources = sorted(self._sources.get(_storage_of(tensor), ()))
        given = self._given.get(_storage_of(tensor))
        untouched = given is not None and given._version == 0 and given.dtype == tensor.dtype
        return sources, tensor.storage_offset() if untouched and tensor.is_contiguous() else None


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
