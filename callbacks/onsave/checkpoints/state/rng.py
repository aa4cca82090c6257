"""A rank's random number generators, in the form in which the Trainer saves them."""

import random
from typing import Any

import numpy as np
import torch


def rng_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if kind := _accelerator():
        state[kind] = torch.get_device_module(kind).get_rng_state()
    return state


def set_rng_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if (kind := _accelerator()) and kind in state:
        own = state[kind]
        if isinstance(own, list):  # a distributed Trainer saves every device's
            own = own[torch.accelerator.current_device_index() % len(own)]
        torch.get_device_module(kind).set_rng_state(own)


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device else None
