"""Takes off what training has added to the names of tensors."""

import re
from collections.abc import Collection, Mapping

from onsave.checkpoints.export.weight import Weight
from onsave.checkpoints.layout import plain_name

_USUAL_PREFIX = "model."  # the key of the model's state in a distributed checkpoint
_TRAINING_STATE = re.compile(r"optim|sched|rng|scaler", re.IGNORECASE)
_ANCHORS = 8  # names to look for; any one may be absent, as a tied weight is


def without_wrappers(stored: Mapping[str, Weight]) -> dict[str, Weight]:
    return {plain_name(name): weight for name, weight in stored.items()}


def prefix_of(stored: Collection[str], known: Collection[str]) -> str:
    """The prefix, such as `model.` or `app.model.module.`, under which most of the known names are stored."""
    names = sorted(known)
    anchors = names[:: len(names) // _ANCHORS + 1]
    candidates = {key.removesuffix(name) for name in anchors for key in stored if f".{key}".endswith(f".{name}")}
    if not candidates:
        return _USUAL_PREFIX if any(key.startswith(_USUAL_PREFIX) for key in stored) else ""

    def merit(prefix: str) -> tuple[int, bool, int]:  # a copy of the model, such as a moving average, matches too
        return sum(prefix + name in stored for name in names), prefix == _USUAL_PREFIX, -len(prefix)

    return max(sorted(candidates), key=merit)


def left_out(prefix: str, stored: Collection[str]) -> list[str]:
    """What lies outside the prefix and is not plainly training state."""
    return sorted(key for key in stored if not key.startswith(prefix) and not _TRAINING_STATE.search(key))


def below(prefix: str, stored: Mapping[str, Weight]) -> dict[str, Weight]:
    return {name.removeprefix(prefix): weight for name, weight in stored.items() if name.startswith(prefix)}
