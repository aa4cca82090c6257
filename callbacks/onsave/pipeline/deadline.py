"""A time limit on Hub calls made in the training process, whose Hub client is the user's and is left as it is."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from onsave.stores.store import StoreUnavailable

T = TypeVar("T")


def within(seconds: float, call: Callable[[], T]) -> T:
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()  # a pool's thread would be waited for at exit
    try:
        return answer.result(seconds)
    except TimeoutError:
        raise StoreUnavailable(f"no answer from the Hub in {seconds:g} s") from None
