"""A copy of a live model that has no values and no training wrappers.

Asking a sharded model about itself can start a collective, which hangs when only one rank asks. Its twin is an
ordinary module on the meta device, so transformers and PEFT can be asked anything about it.
"""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from onsave.checkpoints.layout import WRAPPER_NAMES

_KEEP_IT_AS_MODULE = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}
_BOUND_TO_THE_LIVE_MODEL = ("forward", "_compiled_call_impl", "_tp_info")
_OWN_COPIES = ("config", "generation_config")  # saving them changes them
_FLAT = "_flat_param"


def twin_of(model: nn.Module) -> nn.Module:
    return _Twins(model).module(model)


class _Twins:
    def __init__(self, model: nn.Module) -> None:
        self._made: dict[int, Any] = {}  # by the original's id, so that what is shared stays shared
        self._flattened = _flattened_parameters(model)

    def module(self, live: nn.Module) -> nn.Module:
        live = _unwrapped(live)
        if id(live) in self._made:
            return self._made[id(live)]
        twin: nn.Module = object.__new__(_class_before_sharding(live))
        self._made[id(live)] = twin
        flattened = self._flattened.get(id(live), {})
        parameters = {name: self._tensor(value) for name, value in live._parameters.items() if name != _FLAT}
        vars(twin).update(
            {
                name: self._attribute(name, value)
                for name, value in vars(live).items()
                if name not in _BOUND_TO_THE_LIVE_MODEL and name not in flattened
            },
            _parameters=parameters | flattened,
            _buffers={name: self._tensor(value) for name, value in live._buffers.items()},
            _modules={name: None if child is None else self.module(child) for name, child in live._modules.items()},
        )
        return twin

    def _tensor(self, live: torch.Tensor | None) -> torch.Tensor | None:
        if live is None:
            return None
        if id(live) not in self._made:
            self._made[id(live)] = _without_values(getattr(live, "ds_shape", live.shape), live)  # ZeRO-3 empties it
        return self._made[id(live)]

    def _attribute(self, name: str, value: Any) -> Any:
        if name.endswith("_hooks") and name != "_state_dict_hooks" and isinstance(value, dict):
            return OrderedDict()  # sharding does its collectives in hooks
        return copy.deepcopy(value, self._made) if name in _OWN_COPIES else value


def _without_values(shape: torch.Size, like: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=like.dtype, device="meta")
    return nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor


def _unwrapped(module: nn.Module) -> nn.Module:
    if any(kind.__name__ in _KEEP_IT_AS_MODULE for kind in type(module).__mro__):
        return _unwrapped(module.module)
    return next((_unwrapped(module._modules[name]) for name in WRAPPER_NAMES if name in module._modules), module)


def _class_before_sharding(module: nn.Module) -> type:
    """FSDP2 gives a module a new class, made of `FSDPModule` and its own."""
    return next(
        kind for kind in type(module).__mro__ if not any(base.__name__ == "FSDPModule" for base in kind.__mro__)
    )


def _flattened_parameters(model: nn.Module) -> dict[int, dict[str, torch.Tensor]]:
    """The parameters that FSDP1 has merged into flat ones, by the id of the module that they came from."""
    found: dict[int, dict[str, torch.Tensor]] = {}
    for wrapper in model.modules():
        if (flat := getattr(vars(wrapper).get("_handle"), "flat_param", None)) is None:
            continue
        for (name, module, _), shape in zip(flat._param_infos, flat._shapes, strict=True):
            found.setdefault(id(module), {})[name] = _without_values(shape, flat)
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            found.setdefault(id(module), {})[name] = found[id(first_module)][first_name]
    return found
