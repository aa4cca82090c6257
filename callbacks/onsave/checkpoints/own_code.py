"""The configs of a model that is right only with the user's own code, such as a subclass with its own `forward`.

They lack the keys by which the Auto classes and vLLM choose a class, so those fail and do not load another model.
`from_pretrained` of the user's class needs none of these keys.
"""

from typing import Any

_KEY = "onsave_needs_own_code"
_CLASS_KEYS = ("model_type", "architectures", "auto_map")


def config_for_own_code(config: dict[str, Any], own_code: str) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _CLASS_KEYS}
    if str(config.get("transformers_version")).startswith("4."):  # without a type, it guesses one from the path
        kept["model_type"] = "own_code"
    return kept | {_KEY: own_code}


def adapter_config_for_own_code(config: dict[str, Any], own_code: str) -> dict[str, Any]:
    """Its base model gets a name that is no repo's, which loaders show in their error. `PeftModel` is given a base."""
    base = f"{config.get('base_model_name_or_path')} (load it with {own_code})"
    return config | {"base_model_name_or_path": base, "auto_mapping": {_KEY: own_code}}  # PEFT warns of new keys


def own_code_named_in(config: dict[str, Any]) -> str | None:
    """`config` is a revision's config or adapter config."""
    return config.get(_KEY) or (config.get("auto_mapping") or {}).get(_KEY)
