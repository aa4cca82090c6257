"""Copies a model to the meta device, without training wrappers or hooks.

Calling a sharded model's methods can start a collective, which hangs when only one rank calls. The copy's are safe.
"""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from onsave.checkpoints.layout import WRAPPER_NAMES

_PARALLEL_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}  # the model is their `.module`
_SKIPPED_ATTRIBUTES = ("forward", "_compiled_call_impl", "_tp_info")  # they refer to the original model
_DEEP_COPIED_ATTRIBUTES = ("config", "generation_config")  # saving modifies them
_FLAT_PARAMETER = "_flat_param"


def meta_copy(model: nn.Module) -> nn.Module:
    return MetaCopier(model).module(model)


class MetaCopier:
    def __init__(self, model: nn.Module) -> None:
        self._copies: dict[int, Any] = {}  # by the original's id, so that shared modules and tied weights stay shared
        self._flattened = _flattened_parameters(model)
        self.originals: dict[int, torch.Tensor] = {}  # by the id of the copy; without FSDP1's flattened parameters
        self.live_modules: dict[int, nn.Module] = {}  # by the id of the copy

    def module(self, live: nn.Module) -> nn.Module:
        live = _unwrapped(live)
        if id(live) in self._copies:
            return self._copies[id(live)]
        meta: nn.Module = object.__new__(_class_before_sharding(live))
        self._copies[id(live)], self.live_modules[id(meta)] = meta, live
        flattened = self._flattened.get(id(live), {})
        parameters = {name: self._tensor(value) for name, value in live._parameters.items() if name != _FLAT_PARAMETER}
        vars(meta).update(
            {
                name: self._attribute(name, value)
                for name, value in vars(live).items()
                if name not in _SKIPPED_ATTRIBUTES and name not in flattened
            },
            _parameters=parameters | flattened,
            _buffers={name: self._tensor(value) for name, value in live._buffers.items()},
            _modules={name: None if child is None else self.module(child) for name, child in live._modules.items()},
        )
        return meta

    def _tensor(self, live: torch.Tensor | None) -> torch.Tensor | None:
        if live is None:
            return None
        if id(live) not in self._copies:
            # Under ZeRO-3 a parameter is empty, and `ds_shape` is its real shape.
            self._copies[id(live)] = _meta_tensor(getattr(live, "ds_shape", live.shape), live)
            self.originals[id(self._copies[id(live)])] = live
        return self._copies[id(live)]

    def _attribute(self, name: str, value: Any) -> Any:
        if name.endswith("_hooks") and name != "_state_dict_hooks" and isinstance(value, dict):
            return OrderedDict()  # FSDP and DeepSpeed start their collectives from hooks
        return copy.deepcopy(value, self._copies) if name in _DEEP_COPIED_ATTRIBUTES else value


def _meta_tensor(shape: torch.Size, like: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=like.dtype, device="meta")
    return nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor


def _unwrapped(module: nn.Module) -> nn.Module:
    if any(cls.__name__ in _PARALLEL_WRAPPERS for cls in type(module).__mro__):
        return _unwrapped(module.module)
    return next((_unwrapped(module._modules[name]) for name in WRAPPER_NAMES if name in module._modules), module)


def _class_before_sharding(module: nn.Module) -> type:
    """The module's original class. FSDP2 replaces it with a subclass of both that class and `FSDPModule`."""
    return next(cls for cls in type(module).__mro__ if not any(base.__name__ == "FSDPModule" for base in cls.__mro__))


def _flattened_parameters(model: nn.Module) -> dict[int, dict[str, torch.Tensor]]:
    """The parameters that FSDP1 has merged into flat ones, by the id of the module that they came from."""
    found: dict[int, dict[str, torch.Tensor]] = {}
    for wrapper in model.modules():
        if (flat := getattr(vars(wrapper).get("_handle"), "flat_param", None)) is None:
            continue
        for (name, module, _), shape in zip(flat._param_infos, flat._shapes, strict=True):
            found.setdefault(id(module), {})[name] = _meta_tensor(shape, flat)
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            found.setdefault(id(module), {})[name] = found[id(first_module)][first_name]
    return found
