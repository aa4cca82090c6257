"""Prevents an invalid generation config from crashing training at its first save.

transformers loads a config with settings that have no effect, such as a temperature without sampling, but refuses to
save it once anything in it has changed. The Trainer changes it when it aligns the special tokens.
"""

import os
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationConfig

from onsave.base import compat
from onsave.base.errors import BadInput
from onsave.export.model_files import GENERATION_CONFIG


class UncheckedGenerationConfig(GenerationConfig):
    """A generation config that is saved without validation."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if args or kwargs:  # not a model's save
            super().save_pretrained(save_directory, *args, **kwargs)
        else:
            write_generation_config(self, Path(save_directory))


def write_generation_config(config: GenerationConfig, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / GENERATION_CONFIG).write_text(compat.generation_config_json(config), encoding="utf-8")


def allow_saving_generation_config(model: nn.Module) -> None:
    """Let the model's generation configs be saved. No value is changed, because training may generate with them."""
    for config in _generation_configs(model):
        if type(config) is GenerationConfig:
            try:
                config.validate(strict=True)
            except ValueError:
                config.__class__ = UncheckedGenerationConfig


def require_loadable_generation_config(model: nn.Module) -> None:
    for config in _generation_configs(model):
        try:
            config.validate()
            compat.generation_config_json(config)
        except (TypeError, ValueError) as error:
            raise BadInput(
                f"the model's generation config could not be saved and loaded again: {str(error).rstrip('.')}. "
                "Correct model.generation_config before training."
            ) from None


def _generation_configs(model: nn.Module) -> list[GenerationConfig]:
    found = (vars(module).get("generation_config") for module in model.modules())
    return [config for config in found if isinstance(config, GenerationConfig)]
