"""Copies and restores the random generators that loading data can draw from. This takes tens of microseconds."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_INNER_OBJECTS = ("data_collator", "dataset")  # where the wrappers of transformers, accelerate and torch keep theirs

GeneratorStates = dict[str, Any]


def generator_owners(dataset: Any, collator: Any) -> dict[str, Any]:
    """The objects that may have a generator of their own as an attribute, by a name that is the same at each start."""

    def with_inner(name: str, owner: Any) -> Iterator[tuple[str, Any]]:
        if hasattr(owner, "__dict__"):
            yield name, owner
            for inner in _INNER_OBJECTS:
                if (value := vars(owner).get(inner)) is not owner:
                    yield from with_inner(f"{name}.{inner}", value)

    return dict([*with_inner("dataset", dataset), *with_inner("collator", collator)])


def read_generators(owners: Mapping[str, Any]) -> GeneratorStates:
    """The states of the global generators of Python, NumPy and torch on the CPU, and of the owners' own."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": _state_of(torch.default_generator)}
    for name, owner in owners.items():
        for attribute, value in vars(owner).items():
            if (state := _state_of(value)) is not None:
                states[f"{name}.{attribute}"] = state
    return states


def restore_generators(owners: Mapping[str, Any], states: GeneratorStates) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    _set_state(torch.default_generator, states["torch"])
    for name, owner in owners.items():
        for attribute, value in list(vars(owner).items()):
            if (state := states.get(f"{name}.{attribute}")) is None:
                continue
            if value is None and isinstance(state, bytes):  # transformers' collators create theirs at the first batch
                setattr(owner, attribute, value := torch.Generator())
            _set_state(value, state)


def _state_of(generator: Any) -> Any:
    """The state of a random generator on the CPU. None for any other value."""
    if isinstance(generator, torch.Generator) and generator.device.type == "cpu":
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if type(generator) is random.Random:
        return generator.getstate()
    return None


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
