"""Records, when training starts, all that a sharded checkpoint lacks to become a model folder."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from onsave.base.files import whole_folder
from onsave.base.logging import logger
from onsave.checkpoints.dtypes import torch_name
from onsave.checkpoints.export.companions import GENERATION_CONFIG
from onsave.checkpoints.export.plan import Plan, write_plan
from onsave.checkpoints.export.trace import adapter_name, has_adapter, plan_of
from onsave.checkpoints.export.twin import twin_of


def loaded_dtypes(model: nn.Module) -> dict[str, str]:
    """The dtype of each tensor. Ask before training starts: mixed precision turns them into float32."""
    return {name: torch_name(tensor.dtype) for name, tensor in _tensors_of(twin_of(model)).items()}


def write_template(folder: Path, model: nn.Module, processing_class: Any, dtypes: dict[str, str] | None = None) -> None:
    """Runs on one rank, with the model as it is being trained. Starts no collective, and changes nothing."""
    twin = twin_of(model)
    for name, tensor in _tensors_of(twin).items():
        if dtypes and name in dtypes and tensor.is_floating_point():
            tensor.data = torch.empty_like(tensor, dtype=getattr(torch, dtypes[name]))
    with whole_folder(folder) as scratch:
        if has_adapter(twin):
            _save_adapter_config(scratch, twin)
        else:
            _save_generation_config(scratch, twin)
        _save_config(scratch, twin.get_base_model() if hasattr(twin, "get_base_model") else twin)
        if processing_class is not None:
            processing_class.save_pretrained(scratch)
        write_plan(scratch, _plan_or_none(twin))


def _tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _save_config(folder: Path, model: nn.Module) -> None:
    """As `save_pretrained` does it. On its own, a config saves neither class nor dtype."""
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
        # Not `save_pretrained`, which refuses settings that merely have no effect.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG, use_diff=True, keys_to_pop=["compile_config"])


def _save_adapter_config(folder: Path, model: nn.Module) -> None:
    config = copy.copy(model.peft_config[adapter_name(model)])
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # Without a task, this is how AutoPeftModel finds the class of the base model.
    classes = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else classes)


def _plan_or_none(model: nn.Module) -> Plan | None:
    """A model that cannot be traced must still train: only sharded saves need a plan, and a config can give one."""
    try:
        return plan_of(model)
    except Exception as error:
        logger.warning(f"could not work out how this model is saved ({error!r}). Export will go by its config.")
        return None
