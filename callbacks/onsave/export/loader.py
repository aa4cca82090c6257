"""Builds the model that `from_pretrained` would build for a revision, and compares it with the model being trained.

Both are on the meta device, so only names and shapes are compared, and the model's size does not matter.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import transformers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from onsave.base.errors import BadInput
from onsave.export.with_transformers import build_on_meta, candidate_classes

Shapes = Mapping[str, list[int]]


@dataclass
class TensorDifferences:
    """The tensors on which a revision and the model that loads it would disagree."""

    loader: PreTrainedModel
    missing: list[str] = field(default_factory=list)  # the loader would give them random values
    unexpected: list[str] = field(default_factory=list)  # the loader would ignore them
    resized: list[str] = field(default_factory=list)  # the loader would refuse them

    @property
    def count(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.resized)


def has_remote_code(model: PreTrainedModel) -> bool:
    return model._auto_class is not None


def library_class(model: nn.Module) -> Any:
    """The class of transformers that the model is, or that it inherits from. None if it has its own model type."""
    if not isinstance(model, PreTrainedModel) or has_remote_code(model):
        return None
    classes: tuple[Any, ...] = type(model).__mro__
    for cls in classes:
        if cls.__module__.startswith("transformers.models.") and not cls.__name__.endswith("PreTrainedModel"):
            is_known = cls is type(model) or cls.config_class.model_type == model.config.model_type
            return cls if is_known else None
    return None


def compare_with_loader(model: nn.Module, published: Shapes) -> TensorDifferences | None:
    """Compare with the class that fits best. None if transformers has no class for the model.

    Raises `BadInput` if no class can be built from the model's config.
    """
    config = getattr(model, "config", None)
    if not isinstance(config, PretrainedConfig):
        return None
    if isinstance(model, PreTrainedModel) and has_remote_code(model):
        classes = [type(model)]
    elif own := library_class(model):
        classes = [own]
    else:
        names = dict.fromkeys(candidate_classes({"model_type": config.model_type}))
        classes = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
    if not classes:
        return None
    best = compare(published, build_on_meta(classes[0], type(config), config.to_json_string()))
    for cls in classes[1:]:
        if best.count:
            with suppress(BadInput):
                other = compare(published, build_on_meta(cls, type(config), config.to_json_string()))
                best = min(best, other, key=lambda found: found.count)
    return best


def compare(published: Shapes, loader: PreTrainedModel) -> TensorDifferences:
    """Compare the published shapes, which have live names, with the tensors that `loader` expects."""
    expected, found, loaded = loader.state_dict(keep_vars=True), TensorDifferences(loader), set()
    for name, shape in published.items():
        target = next((each for each in name_variants(name, loader) if each in expected), None)
        if target is None:
            found.unexpected.append(name)
            continue
        loaded.add(id(expected[target]))  # tied weights are one object, and one of their names is enough
        if list(expected[target].shape) != shape:
            found.resized.append(name)
    found.missing = [name for name, parameter in loader.named_parameters() if id(parameter) not in loaded]
    return found


def name_variants(name: str, model: PreTrainedModel) -> list[str]:
    """The name with and without a prefix such as `model.`. `from_pretrained` accepts both, to add or drop a head."""
    prefix = f"{model.base_model_prefix}."
    return [name, name.removeprefix(prefix), prefix + name]


def is_separate(name: str, lacking: nn.Module, having: nn.Module) -> bool:
    """Whether a tensor that only one of two models has is in a part of its own, such as a value head or a pooler.

    The layers that both have then compute the same. That is not so for an added layer or bias, or for a replaced layer.
    """
    *path, last = name.split(".")
    for depth, part in enumerate(path):
        if getattr(lacking, part, None) is None:
            return not part.isdigit() and (depth == 0 or type(lacking) is type(having))
        lacking, having = getattr(lacking, part), getattr(having, part, None)
    return not hasattr(lacking, last) and (not path or type(lacking) is type(having))


def is_tensor_parallel(model: nn.Module) -> bool:
    """Whether the model uses tensor or expert parallelism. Then a rank's part of a tensor can look like a whole one."""
    replaced = any(type(module).__module__.startswith("deepspeed.") for module in model.modules())
    return replaced or bool(getattr(model, "_tp_size", None))


def some_of(names: Iterable[str]) -> str:
    """The first name and a count of the others, such as "lm_head.weight and 3 more"."""
    first, *others = names
    return f"{first} and {len(others)} more" if others else first
