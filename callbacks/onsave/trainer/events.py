"""Gives a run's events to the Trainer's callbacks: on the training thread, between steps, and on every rank."""

import copy
import inspect
from typing import Any

from onsave.base.logging import logger
from onsave.checkpoints import ranks
from onsave.ledger.events import EVENTS, Event
from onsave.run.event_feed import EventFeed
from onsave.trainer.callback import SharedCallback
from onsave.trainer.internals import patching


class EventRelay:
    def __init__(self, shared: SharedCallback) -> None:
        self._shared = shared
        self._is_subscribed = False
        self._received: list[Event] = []
        # After all callbacks have had the Trainer's event, so that their order does not matter.
        handler = shared.trainer.callback_handler
        patching.wrap(handler, "on_train_begin", self._then_begin)
        patching.wrap(handler, "on_step_end", self._then_deliver)
        patching.wrap(handler, "on_train_end", self._then_deliver)

    @property
    def _feed(self) -> EventFeed | None:
        """The run's events. Only rank 0 has them."""
        return self._shared.run.events

    def begin(self) -> None:
        """Subscribe to the events, and queue the earlier ones: after a restart, a callback has lost its state."""
        if any(ranks.gather(any(self._listeners(kind) for kind in EVENTS))):
            if not self._is_subscribed:
                self._shared.exchange.subscribe(self._offer, self._receive)
                self._is_subscribed = True
            self._received = [event | {"replayed": True} for event in ranks.on_main(self._listen)]

    def _then_begin(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        self.begin()
        return self._deliver(control)

    def _listen(self) -> list[Event]:
        if (feed := self._feed) is None:
            return []
        feed.after_training = self._deliver_after_training
        return feed.earlier

    def _offer(self) -> list[Event] | None:
        return (self._feed and self._feed.take()) or None

    def _receive(self, offers: list[list[Event]]) -> None:
        self._received += [event for events in offers for event in events]

    def _then_deliver(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return self._deliver(original(*args, **kwargs))

    def _deliver(self, control: Any) -> Any:
        events, self._received = self._received, []
        for event in events:
            for callback in self._listeners(event["event"]):
                control = self._call(callback, copy.deepcopy(event), control)
        return control

    def _call(self, callback: Any, event: Event, control: Any) -> Any:
        """Call one callback through the handler, which adds the usual arguments and sees if it stops training."""
        trainer, name = self._shared.trainer, f"on_{event['event']}"
        handler, method = trainer.callback_handler, getattr(callback, name)
        all_callbacks, handler.callbacks = handler.callbacks, [callback]

        def with_event(*args: Any, **kwargs: Any) -> Any:
            handler.callbacks = all_callbacks  # the method may call `trainer.log`
            return method(*args, event=event, **kwargs)

        with patching.replaced(callback, **{name: with_event}):
            return handler.call_event(name, trainer.args, trainer.state, control)

    def _deliver_after_training(self) -> None:
        """Deliver the events that come after training. Only on rank 0, because the others may have exited."""
        if self._shared.trainer.is_in_train:
            return
        self._received = self._offer() or []
        try:
            self._deliver(self._shared.trainer.control)
        except Exception as error:  # the run's summary and exit status must still follow
            logger.warning(f"a callback failed on an event after training: {error!r}")

    def _listeners(self, kind: str) -> list[Any]:
        callbacks = self._shared.trainer.callback_handler.callbacks
        return [callback for callback in callbacks if _takes_an_event(getattr(callback, f"on_{kind}", None))]


def _takes_an_event(method: Any) -> bool:
    """Whether a method accepts `event`. A callback may have an unrelated method of the same name."""
    try:
        inspect.signature(method).bind_partial("args", "state", "control", event={})
    except TypeError:
        return False
    return True
