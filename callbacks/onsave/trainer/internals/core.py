"""The private parts of the Trainer that every callback relies on."""

import inspect

from transformers import Trainer

from onsave.base.errors import BadInput


def calling_trainer() -> Trainer:
    """The trainer whose event is being handled. Callbacks are not given it, so it is taken from the call stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
    raise BadInput("this callback was not called by a Trainer. Add it with onsave.attach(trainer, ...).")


def require(owner: object, *names: str) -> None:
    """Stop before step 1 if this version of a library lacks a private name that we use."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise BadInput(
            f"{label} has no {', '.join(missing)}, which onsave relies on. "
            "Install the library versions that this onsave supports, or upgrade onsave."
        )
