"""Turns the tensors that `save_pretrained` wrote back into the live model's.

They differ where transformers converts on loading: a mixture of experts has one tensor for each expert on disk, and
one for each layer in memory.
"""

import copy
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch

Read = Callable[[], torch.Tensor]


def live_tensors(model: torch.nn.Module, saved: Mapping[str, Read], live: Container[str]) -> Iterator[tuple[str, Any]]:
    """Each saved tensor under its live name, one at a time."""
    if not hasattr(model, "save_pretrained") or not hasattr(model, "base_model_prefix"):
        yield from ((name, read()) for name, read in saved.items())
        return
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = [*(getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model))]
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    converter_for = {pattern: each for each in converters for pattern in each.source_patterns}
    gathered: dict[str, Any] = {}
    for name in sorted(saved, key=loading.dot_natural_key):  # expert 2 before expert 10
        target, pattern = loading.rename_source_key(name, renamings, converters)
        if target not in live:
            yield name, saved[name]()
        elif pattern is None:
            yield target, saved[name]()
        else:
            if target not in gathered:
                gathered[target] = copy.deepcopy(converter_for[pattern])
            gathered[target].add_tensor(target, name, pattern, saved[name])
    for target, converter in gathered.items():
        for name, tensor in converter.convert(target, model=model, config=model.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor
