"""Chooses the dtype that each tensor of an export is written in."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from onsave.base.logging import logger
from onsave.checkpoints.formats.lazy_tensor import FLOATS, FROM_TORCH, ITEM_SIZE, LazyTensor
from onsave.export.mapping import TensorMapping


def choose_casts(
    weights: Mapping[str, LazyTensor], requested: str, mapping: TensorMapping | None, config: dict[str, Any]
) -> dict[str, str]:
    """The tensors to cast, each with its new dtype. `config` is empty for an adapter."""
    if config.get("quantization_config"):
        if requested != "auto":
            logger.warning(f"the model is quantized, so its weights are not cast to {requested}.")
        return {}
    floats = {name: weight.dtype for name, weight in weights.items() if weight.dtype in FLOATS}
    if mapping:
        wanted = _dtypes_from_mapping(floats, requested, mapping, config)
    elif config and most_common_dtype(weights) in ("F16", "BF16"):  # float32 tensors in such a model are intentional
        wanted = {name: FROM_TORCH.get(requested, dtype) for name, dtype in floats.items() if dtype != "F32"}
    else:
        wanted = dict.fromkeys(floats, FROM_TORCH.get(requested) or _config_dtype(config) or "F64")
    if requested == "auto":  # a wider type would double the size and add nothing
        return {name: dtype for name, dtype in wanted.items() if ITEM_SIZE[dtype] < ITEM_SIZE[floats[name]]}
    return {name: dtype for name, dtype in wanted.items() if dtype != floats[name]}


def most_common_dtype(weights: Mapping[str, LazyTensor]) -> str | None:
    """The floating-point dtype that most of the values have."""
    counts: Counter[str] = Counter()
    for weight in weights.values():
        if weight.dtype in FLOATS:
            counts[weight.dtype] += math.prod(weight.shape)
    return max(counts, key=counts.__getitem__, default=None)


def _dtypes_from_mapping(
    floats: Mapping[str, str], requested: str, mapping: TensorMapping, config: dict[str, Any]
) -> dict[str, str]:
    model_dtype = FROM_TORCH.get(requested) or _config_dtype(config)
    wanted = {}
    for name, stored in floats.items():
        output = mapping.outputs.get(name)
        if output and model_dtype in output.float32_under:
            wanted[name] = "F32"
        elif requested == "auto" and output and output.dtype in FLOATS:
            wanted[name] = output.dtype
        else:
            wanted[name] = model_dtype or stored
    return wanted


def _config_dtype(config: dict[str, Any]) -> str | None:
    dtype = FROM_TORCH.get(str(config.get("dtype") or config.get("torch_dtype")))
    return dtype if dtype in FLOATS else None
