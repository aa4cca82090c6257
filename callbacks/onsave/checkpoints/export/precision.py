"""Decides the dtype of each published tensor."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from onsave.base.logging import logger
from onsave.checkpoints.dtypes import FLOATS, FROM_TORCH, ITEM_SIZE
from onsave.checkpoints.export.plan import Plan
from onsave.checkpoints.export.weight import Weight


def choose(weights: Mapping[str, Weight], asked: str, plan: Plan | None, config: dict[str, Any]) -> dict[str, str]:
    """The tensors to cast, each with its new dtype. `config` is empty for an adapter."""
    if config.get("quantization_config"):
        if asked != "auto":
            logger.warning(f"the model is quantized, so its weights are not cast to {asked}.")
        return {}
    floats = {name: weight.dtype for name, weight in weights.items() if weight.dtype in FLOATS}
    if plan:
        wanted = _by_plan(floats, asked, plan, config)
    elif config and main_dtype(weights) in ("F16", "BF16"):  # whatever is float32 in such a model is so on purpose
        wanted = {name: FROM_TORCH.get(asked, dtype) for name, dtype in floats.items() if dtype != "F32"}
    else:
        wanted = dict.fromkeys(floats, FROM_TORCH.get(asked) or _of_config(config) or "F64")
    if asked == "auto":  # a wider type would double the size and add nothing
        return {name: dtype for name, dtype in wanted.items() if ITEM_SIZE[dtype] < ITEM_SIZE[floats[name]]}
    return {name: dtype for name, dtype in wanted.items() if dtype != floats[name]}


def main_dtype(weights: Mapping[str, Weight]) -> str | None:
    """The floating type of most of the values."""
    counts: Counter[str] = Counter()
    for weight in weights.values():
        if weight.dtype in FLOATS:
            counts[weight.dtype] += math.prod(weight.shape)
    return max(counts, key=counts.__getitem__, default=None)


def _by_plan(floats: Mapping[str, str], asked: str, plan: Plan, config: dict[str, Any]) -> dict[str, str]:
    model_dtype = FROM_TORCH.get(asked) or _of_config(config)
    wanted = {}
    for name, stored in floats.items():
        output = plan.outputs.get(name)
        if output and model_dtype in output.float32_under:
            wanted[name] = "F32"
        elif asked == "auto" and output and output.dtype in FLOATS:
            wanted[name] = output.dtype
        else:
            wanted[name] = model_dtype or stored
    return wanted


def _of_config(config: dict[str, Any]) -> str | None:
    dtype = FROM_TORCH.get(str(config.get("dtype") or config.get("torch_dtype")))
    return dtype if dtype in FLOATS else None
