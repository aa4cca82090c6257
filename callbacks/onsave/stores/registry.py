"""Opens the store that a run's settings name. To add a store, write its module and add it to `_STORES`."""

from importlib import import_module
from typing import TYPE_CHECKING

from onsave.ledger.ledger import Ledger
from onsave.ledger.records import PushRecord
from onsave.stores.store import Store

if TYPE_CHECKING:
    from onsave.settings.run import Settings

# The setting that selects a store, and its module and class. The first row whose setting is given is used.
# A module is imported only when it is used, because the Hub client is slow to import.
_STORES = (
    ("hub_model_id", "hub", "HubStore"),
    (None, "local", "LocalStore"),
)


def open_store(settings: "Settings", ledger: Ledger) -> Store:
    """This makes no network call."""
    module, name = next((module, name) for key, module, name in _STORES if key is None or getattr(settings, key))
    return getattr(import_module(f"onsave.stores.{module}"), name)(settings, ledger)


def open_store_of(push: PushRecord, settings: "Settings", ledger: Ledger) -> Store:
    """The store that holds a published revision. The recipe may name another one by now."""
    return open_store(settings.model_copy(update={"hub_model_id": push.repo}), ledger)
