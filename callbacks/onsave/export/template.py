"""Writes the template when training starts: the configs, tokenizer and tensor mapping that shards lack."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from onsave.base import compat
from onsave.base.files import whole_folder
from onsave.base.logging import logger
from onsave.checkpoints.formats.lazy_tensor import torch_name
from onsave.export.generation_config import write_generation_config
from onsave.export.loader import has_remote_code, library_class
from onsave.export.mapping import TensorMapping, write_mapping
from onsave.export.meta_copy import meta_copy
from onsave.export.model_files import ModelFindings
from onsave.export.tracing import adapter_name, base_of, has_adapter, trace_mapping


def loaded_dtypes(model: nn.Module) -> dict[str, str]:
    """The dtype of each tensor. Call this before training starts, because mixed precision casts them to float32."""
    return {name: torch_name(tensor.dtype) for name, tensor in _tensors_of(meta_copy(model)).items()}


def write_template(
    folder: Path,
    model: nn.Module,
    processing_class: Any,
    dtypes: dict[str, str] | None = None,
    findings: ModelFindings | None = None,
) -> None:
    """Write the template of the model in training. Call on one rank: it starts no collective and changes no model.

    `findings` are those of `check_model`.
    """
    meta = meta_copy(model)
    for name, tensor in _tensors_of(meta).items():
        if dtypes and name in dtypes and tensor.is_floating_point():
            tensor.data = torch.empty_like(tensor, dtype=getattr(torch, dtypes[name]))
    with whole_folder(folder) as temporary:
        if has_adapter(meta):
            _save_adapter_config(temporary, meta)
        _save_config(temporary, base_of(meta))
        _save_generation_config(temporary, base_of(meta))
        if processing_class is not None:
            processing_class.save_pretrained(temporary)
        adapter = adapter_name(meta) if has_adapter(meta) else None
        write_mapping(temporary, _mapping_or_none(meta), adapter, findings or ModelFindings())


def _tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _save_config(folder: Path, model: nn.Module) -> None:
    """Save the config with the model's class and dtype, as the model's `save_pretrained` does."""
    if not isinstance(getattr(model, "config", None), PretrainedConfig):
        return
    if isinstance(model, PreTrainedModel):
        compat.prepare_configs(model, torch_name(model.dtype))
        model.config.architectures = [(library_class(model) or type(model)).__name__]  # vLLM knows no subclass
        if has_remote_code(model):
            custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)


def _save_generation_config(folder: Path, model: nn.Module) -> None:
    """Save the generation config. An adapter needs it too, because training can change the end-of-sequence tokens."""
    if isinstance(model, PreTrainedModel) and model.can_generate():
        write_generation_config(model.generation_config, folder)


def _save_adapter_config(folder: Path, model: nn.Module) -> None:
    config = copy.copy(model.peft_config[adapter_name(model)])
    base = base_of(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # Without a task, this is how AutoPeftModel finds the class of the base model.
    classes = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else classes)


def _mapping_or_none(model: nn.Module) -> TensorMapping | None:
    """Trace the mapping. If that fails, warn and return None: export can also get a mapping from the config."""
    try:
        return trace_mapping(model)
    except Exception as error:
        logger.warning(f"could not trace how this model is saved ({error!r}). Export will use its config instead.")
        return None
