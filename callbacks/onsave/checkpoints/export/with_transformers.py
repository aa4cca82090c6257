"""The steps that need the model's class: a plan from a bare config, and conversions that are more than slices."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
import transformers

from onsave.base.errors import BadInput, OnsaveError
from onsave.checkpoints.dtypes import FLOATS
from onsave.checkpoints.export import with_torch
from onsave.checkpoints.export.names import left_out, prefix_of
from onsave.checkpoints.export.plan import Plan
from onsave.checkpoints.export.trace import plan_of, signature_of
from onsave.checkpoints.export.weight import Weight

_DEFAULT_HEAD = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"


def plan_from_config(config: dict[str, Any], stored: Collection[str]) -> tuple[str, Plan] | None:
    """The class of transformers that fits the stored names best, and its plan.

    None for custom code, which is never run here, and whose tensors `save_pretrained` does not rename.
    """
    fits: list[tuple[int, str, Any]] = []
    for name in dict.fromkeys(_candidates(config)):
        try:
            model = _empty_model(name, config)
        except BadInput:
            if fits:  # only one more head that might have fitted
                continue
            raise
        fits.append((_misfit(model, stored), name, model))
        if not fits[-1][0]:
            break
    if config.get("auto_map") and all(misfit for misfit, _, _ in fits):
        return None
    if not fits:
        raise BadInput(
            f'transformers {transformers.__version__} has no model of type "{config.get("model_type")}". '
            "Upgrade it, or give --base with the model's own code."
        )
    _, name, model = min(fits, key=lambda fit: fit[0])
    return name, plan_of(model)


def converted(
    plan: Plan, names: Collection[str], live: Mapping[str, Weight], config: dict[str, Any]
) -> dict[str, Weight]:
    """The outputs that transformers has to compute. Only the sources of one of them are in memory at a time."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import revert_weight_conversion

    if plan.adapter or not (architecture := next(_candidates(config), None)):
        raise OnsaveError(f"{min(names)} cannot be made from shards without the live model. Save full state dicts.")
    model = _empty_model(architecture, config)
    if plan.conversions is not None:
        known = get_model_conversion_mapping(model)
        model._weight_conversions = [each for each in known if signature_of(each) in plan.conversions]

    @lru_cache(maxsize=1)
    def convert(*sources: str) -> Any:
        return revert_weight_conversion(model, {source: with_torch.to_tensor(live[source]) for source in sources})

    def compute(name: str) -> torch.Tensor:
        tensor = convert(*plan.outputs[name].sources).get(name)
        if tensor is None or list(tensor.shape) != plan.outputs[name].shape:
            raise OnsaveError(f"this transformers does not produce {name}. Export with the version used for training.")
        return tensor

    def weight(name: str) -> Weight:
        output = plan.outputs[name]
        dtype = live[output.sources[0]].dtype if output.dtype in FLOATS else output.dtype
        return with_torch.computed(dtype, tuple(output.shape), partial(compute, name))

    return {name: weight(name) for name in names}


def _candidates(config: dict[str, Any]) -> Iterator[str]:
    """The classes that the config names, then all for its model type: a bare `config.save_pretrained` names none."""
    yield from (name for name in config.get("architectures") or () if hasattr(transformers, name))
    from transformers.models.auto import modeling_auto

    for table in (_DEFAULT_HEAD, *(name for name in vars(modeling_auto) if name.startswith("MODEL_"))):
        if table.endswith("_NAMES") and (names := getattr(modeling_auto, table).get(config.get("model_type"))):
            yield from [names] if isinstance(names, str) else names


def _misfit(model: Any, stored: Collection[str]) -> int:
    """How many names are on one side only. A headless class finds all of its own, so the rest must count too."""
    live = set(model.state_dict())
    prefix = prefix_of(stored, live)
    differing = {prefix + name for name in live} ^ {key for key in stored if key.startswith(prefix)}
    return len(differing - {prefix + name for name in model.all_tied_weights_keys}) + len(left_out(prefix, stored))


def _empty_model(name: str, config: dict[str, Any]) -> Any:
    kind = getattr(transformers, name)
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return kind._from_config(kind.config_class.from_dict(dict(config)), attn_implementation="eager")
    except Exception as error:
        raise BadInput(f"the config does not describe a {name}: {error}") from None
