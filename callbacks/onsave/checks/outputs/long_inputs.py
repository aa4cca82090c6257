"""The attributes of a model that change its output only on inputs longer than the probe's."""

from typing import Any

from torch import nn
from transformers import PretrainedConfig

from onsave.checks.outputs.probe import plain_name


def long_input_attributes(model: nn.Module) -> dict[str, Any]:
    """Each module's RoPE type and sliding window, by their names without PEFT's wrappers."""
    found = {}
    for path, module in model.named_modules():
        state, prefix = vars(module), plain_name(f"{path}.").lstrip(".")
        if isinstance(state.get("rope_type"), str | dict):
            found[f"{prefix}rope_type"] = state["rope_type"]
        config = state.get("config")
        # With bidirectional attention, Gemma's config halves its window each time that it is read.
        if not isinstance(config, PretrainedConfig) or getattr(config, "use_bidirectional_attention", False):
            continue
        if "sliding_window" in state:
            found[f"{prefix}sliding_window"] = _window(state["sliding_window"], config)
        elif hasattr(config, "sliding_window") and _has_sliding_layers(config):  # it is read in each forward pass
            found[f"{prefix}config.sliding_window"] = _window(config.sliding_window, config)
    return found


def changed_attribute(live: dict[str, Any], loaded: dict[str, Any]) -> str | None:
    """Describe the first attribute that both models have, with different values."""
    for name, value in live.items():
        if loaded.get(name, value) != value:
            return f"{name} is {value!r} in training, but would be {loaded[name]!r}"
    return None


def _has_sliding_layers(config: PretrainedConfig) -> bool:
    layers = getattr(config, "layer_types", None)
    return bool(getattr(config, "use_sliding_window", True)) and (not layers or "sliding_attention" in layers)


def _window(size: Any, config: PretrainedConfig) -> Any:
    """A window that holds the longest input is the same as none."""
    longest = getattr(config, "max_position_embeddings", None)
    return None if isinstance(size, int) and isinstance(longest, int) and size >= longest else size
