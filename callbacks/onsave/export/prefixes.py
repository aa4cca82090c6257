"""Finds the model among the other state in a checkpoint, by the prefix of its tensors' names."""

import re
from collections.abc import Collection, Mapping

from onsave.base.logging import logger
from onsave.checkpoints.formats.lazy_tensor import LazyTensor

_USUAL_PREFIX = "model."  # the key of the model's state in a DCP checkpoint
_TRAINING_STATE = re.compile(r"optim|sched|rng|scaler", re.IGNORECASE)
_SAMPLE_SIZE = 8  # names to search for to find a prefix; one is not enough, because a tied weight may be absent


def model_tensors(stored: dict[str, LazyTensor], known: Collection[str]) -> dict[str, LazyTensor]:
    """The model's tensors, without their prefix. Warns if other tensors are left out."""
    prefix = find_prefix(stored, known)
    if others := other_tensors(prefix, stored):
        logger.warning(
            f"only tensors under {prefix!r} are exported. {len(others)} others are not, such as {others[0]}."
        )
    return under_prefix(prefix, stored)


def find_prefix(stored: Collection[str], known: Collection[str]) -> str:
    """The prefix, such as `model.` or `app.model.module.`, under which most of the known names are stored."""
    names = sorted(known)
    sample = names[:: len(names) // _SAMPLE_SIZE + 1]
    candidates = {key.removesuffix(name) for name in sample for key in stored if f".{key}".endswith(f".{name}")}
    if not candidates:
        return _USUAL_PREFIX if any(key.startswith(_USUAL_PREFIX) for key in stored) else ""

    # A copy of the model, such as a moving average, matches equally well. Then prefer the usual or the shortest prefix.
    def score(prefix: str) -> tuple[int, bool, int]:
        return sum(prefix + name in stored for name in names), prefix == _USUAL_PREFIX, -len(prefix)

    return max(sorted(candidates), key=score)


def other_tensors(prefix: str, stored: Collection[str]) -> list[str]:
    """The names outside the prefix, except those that are clearly training state."""
    return sorted(key for key in stored if not key.startswith(prefix) and not _TRAINING_STATE.search(key))


def under_prefix(prefix: str, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {name.removeprefix(prefix): weight for name, weight in stored.items() if name.startswith(prefix)}
