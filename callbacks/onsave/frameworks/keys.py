"""The keys that onsave reads from a framework's config. Every run imports this module, so it must stay light."""

from collections.abc import Mapping
from typing import Any

# The same as `settings.recipe.OUR_KEYS`, which would take a tenth of a second to import.
KEYS = (
    "callbacks",
    "hub_model_revision",
    "overwrite_hub_revision",
    "system_prompt",
    "benchmarks",
    "onsave",
    "push_to_hub_revision",
)


def uses_onsave(config: Mapping[str, Any]) -> bool:
    """Whether a config has one of onsave's keys. `system_prompt` does not count: other configs may have it too."""
    return any(config.get(key) for key in KEYS if key != "system_prompt")
