"""The steps of an export that need the model's class: a mapping from a config, and conversions other than slicing."""

import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from transformers.modeling_utils import set_zero3_state

from onsave.base import compat
from onsave.base.errors import BadInput, OnsaveError
from onsave.checkpoints.formats.lazy_tensor import FLOATS, LazyTensor, from_function
from onsave.export.mapping import TensorMapping
from onsave.export.prefixes import find_prefix, other_tensors
from onsave.export.tracing import conversion_id, trace_mapping

_CAUSAL_LM_TABLE = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"


def mapping_from_config(config: dict[str, Any], stored: Collection[str]) -> tuple[str, TensorMapping] | None:
    """The name of the transformers class that matches the stored names best, and its mapping.

    None for a model with custom code. That code is never run here, and `save_pretrained` does not rename its tensors.
    """
    fits: list[tuple[int, str, Any]] = []  # (number of mismatched names, class name, model)
    for name in dict.fromkeys(candidate_classes(config)):
        try:
            model = _meta_model(name, config)
        except BadInput:
            if fits:  # an earlier class could be built, so the config is valid
                continue
            raise
        fits.append((_count_mismatches(model, stored), name, model))
        if not fits[-1][0]:
            break
    if config.get("auto_map") and all(mismatches for mismatches, _, _ in fits):
        return None
    if not fits:
        raise BadInput(
            f'transformers {transformers.__version__} has no model of type "{config.get("model_type")}". '
            "Upgrade it, or give --base with the model's own code."
        )
    _, name, model = min(fits, key=lambda fit: fit[0])
    return name, trace_mapping(model)


def converted_tensors(
    mapping: TensorMapping, names: Collection[str], live: Mapping[str, LazyTensor], config: dict[str, Any]
) -> dict[str, LazyTensor]:
    """The outputs that transformers has to compute. Only the sources of one of them are in memory at a time."""
    compat.require_weight_conversion(min(names))
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import revert_weight_conversion

    if mapping.adapter or not (architecture := next(candidate_classes(config), None)):
        raise OnsaveError(f"{min(names)} cannot be built from shards. Save full state dicts during training.")
    model = _meta_model(architecture, config)
    if mapping.conversions is not None:
        known = get_model_conversion_mapping(model)
        model._weight_conversions = [each for each in known if conversion_id(each) in mapping.conversions]

    @lru_cache(maxsize=1)
    def convert(*sources: str) -> Any:
        return revert_weight_conversion(model, {source: live[source].to_torch() for source in sources})

    def compute(name: str) -> torch.Tensor:
        tensor = convert(*mapping.outputs[name].sources).get(name)
        if tensor is None or list(tensor.shape) != mapping.outputs[name].shape:
            raise OnsaveError(
                f"this version of transformers does not produce {name}. Export with the version used for training."
            )
        return tensor

    def weight(name: str) -> LazyTensor:
        output = mapping.outputs[name]
        dtype = live[output.sources[0]].dtype if output.dtype in FLOATS else output.dtype
        return from_function(dtype, tuple(output.shape), partial(compute, name))

    return {name: weight(name) for name in names}


def candidate_classes(config: dict[str, Any]) -> Iterator[str]:
    """The classes that the config names, then all classes of its model type. A config saved alone names none."""
    yield from (name for name in config.get("architectures") or () if hasattr(transformers, name))
    from transformers.models.auto import modeling_auto

    for table in (_CAUSAL_LM_TABLE, *(name for name in vars(modeling_auto) if name.startswith("MODEL_"))):
        if table.endswith("_NAMES") and (names := getattr(modeling_auto, table).get(config.get("model_type"))):
            yield from [names] if isinstance(names, str) else names


def _count_mismatches(model: Any, stored: Collection[str]) -> int:
    """How many names only the model or only the checkpoint has.

    Names outside the prefix count too. Otherwise a class without a head would match a checkpoint that has one.
    """
    live = set(model.state_dict())
    prefix = find_prefix(stored, live)
    differing = {prefix + name for name in live} ^ {key for key in stored if key.startswith(prefix)}
    tied = {prefix + name for name in compat.tied_parameters(model)}
    return len(differing - tied) + len(other_tensors(prefix, stored))


def _meta_model(name: str, config: dict[str, Any]) -> Any:
    cls = getattr(transformers, name)
    return build_on_meta(cls, cls.config_class, json.dumps(config))


def build_on_meta(cls: Any, config_class: Any, config_json: str) -> Any:
    """The model that `from_pretrained` builds for the text of a config.json, without weights."""
    with torch.device("meta"):
        return build_from_config(cls, config_class, config_json)


def build_from_config(cls: Any, config_class: Any, config_json: str, attention: str = "eager") -> Any:
    try:
        # Without `set_zero3_state`, ZeRO-3 would shard the new model, which is a collective.
        with set_zero3_state(), warnings.catch_warnings(action="ignore"):
            config = config_class.from_dict(json.loads(config_json, object_hook=_decode_float))
            return compat.with_ties(cls._from_config(config, attn_implementation=attention))
    except Exception as error:
        raise BadInput(f"the config does not describe a {cls.__name__}: {error}") from None


def _decode_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
