"""Changes to the methods of one object. Its class, and so every other trainer, stays as it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import Trainer

from onsave.trainer.internals import core


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` calls `around(the former method, ...)`."""
    core.require(owner, name)
    setattr(owner, name, partial(around, getattr(owner, name)))


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    former = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(former)


def is_stock(trainer: Trainer, name: str) -> bool:
    """False if a subclass has a method of its own, whose files only it understands."""
    return getattr(type(trainer), name) is getattr(Trainer, name)
