"""Writes the template when training starts: the configs, tokenizer and tensor mapping that a sharded checkpoint lacks.

Calling a sharded model's methods can start a collective, which hangs when only one rank calls. So the template is made
from a copy of the model on the meta device, without training wrappers or hooks.
"""

import copy
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from onsave.base.files import whole_folder
from onsave.base.logging import logger
from onsave.checkpoints.export.mapping import TensorMapping, write_mapping
from onsave.checkpoints.export.model_files import GENERATION_CONFIG
from onsave.checkpoints.export.tracing import adapter_name, has_adapter, trace_mapping
from onsave.checkpoints.formats.lazy_tensor import torch_name
from onsave.checkpoints.layout import WRAPPER_NAMES

_PARALLEL_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}  # the model is their `.module`
_SKIPPED_ATTRIBUTES = ("forward", "_compiled_call_impl", "_tp_info")  # they refer to the original model
_DEEP_COPIED_ATTRIBUTES = ("config", "generation_config")  # saving modifies them
_FLAT_PARAMETER = "_flat_param"


def loaded_dtypes(model: nn.Module) -> dict[str, str]:
    """The dtype of each tensor. Call this before training starts, because mixed precision casts them to float32."""
    return {name: torch_name(tensor.dtype) for name, tensor in _tensors_of(_meta_copy(model)).items()}


def write_template(folder: Path, model: nn.Module, processing_class: Any, dtypes: dict[str, str] | None = None) -> None:
    """Runs on one rank, with the model as it is being trained. Starts no collective, and does not change the model."""
    meta = _meta_copy(model)
    for name, tensor in _tensors_of(meta).items():
        if dtypes and name in dtypes and tensor.is_floating_point():
            tensor.data = torch.empty_like(tensor, dtype=getattr(torch, dtypes[name]))
    with whole_folder(folder) as temporary:
        if has_adapter(meta):
            _save_adapter_config(temporary, meta)
        else:
            _save_generation_config(temporary, meta)
        _save_config(temporary, meta.get_base_model() if hasattr(meta, "get_base_model") else meta)
        if processing_class is not None:
            processing_class.save_pretrained(temporary)
        write_mapping(temporary, _mapping_or_none(meta))


def _tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _save_config(folder: Path, model: nn.Module) -> None:
    """Save the config with the model's class and dtype, as the model's `save_pretrained` does."""
    if not isinstance(getattr(model, "config", None), PreTrainedConfig):
        return
    if isinstance(model, PreTrainedModel):
        model.config.dtype = torch_name(model.dtype)
        model.config.architectures = [type(model).__name__]
        if model.is_remote_code():
            custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)


def _save_generation_config(folder: Path, model: nn.Module) -> None:
    if isinstance(model, PreTrainedModel) and model.can_generate():
        # Not `save_pretrained`, which raises an error for settings that have no effect.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG, use_diff=True, keys_to_pop=["compile_config"])


def _save_adapter_config(folder: Path, model: nn.Module) -> None:
    config = copy.copy(model.peft_config[adapter_name(model)])
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # Without a task, this is how AutoPeftModel finds the class of the base model.
    classes = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else classes)


def _mapping_or_none(model: nn.Module) -> TensorMapping | None:
    """A model that cannot be traced must still train: export can also get a mapping from the config."""
    try:
        return trace_mapping(model)
    except Exception as error:
        logger.warning(f"could not trace how this model is saved ({error!r}). Export will use its config instead.")
        return None


# Copying a model to the meta device


def _meta_copy(model: nn.Module) -> nn.Module:
    return _MetaCopier(model).module(model)


class _MetaCopier:
    def __init__(self, model: nn.Module) -> None:
        self._copies: dict[int, Any] = {}  # by the original's id, so that shared modules and tied weights stay shared
        self._flattened = _flattened_parameters(model)

    def module(self, live: nn.Module) -> nn.Module:
        live = _unwrapped(live)
        if id(live) in self._copies:
            return self._copies[id(live)]
        meta: nn.Module = object.__new__(_class_before_sharding(live))
        self._copies[id(live)] = meta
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
    """FSDP2 replaces a module's class with a subclass of `FSDPModule` and the original class."""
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
