"""A time limit on Hub calls made in the training process, whose Hub client is the user's and is left as it is."""

from collections.abc import Callable
from typing import TypeVar

from onsave.base.processes import in_background
from onsave.stores.store import StoreUnavailable

T = TypeVar("T")


def within(seconds: float, call: Callable[[], T]) -> T:
    try:
        return in_background(call).result(seconds)
    except TimeoutError:
        raise StoreUnavailable(f"no answer from the Hub in {seconds:g} s") from None
