"""Opens the store that a run's settings name. To add a store, write its module and add it to `_STORES`."""

from importlib import import_module
from typing import TYPE_CHECKING

from onsave.ledger.ledger import Ledger
from onsave.ledger.records import PushRecord
from onsave.stores.store import Store

if TYPE_CHECKING:
    from onsave.settings.run import Settings

# By module: the class, and the setting that selects it. The first store whose setting is given is used.
# A module is imported only when it is used, because the Hub client is slow to import.
_STORES = {
    "hub": ("HubStore", "hub_model_id"),
    "local": ("LocalStore", None),
}


def open_store(settings: "Settings", ledger: Ledger) -> Store:
    """This makes no network call."""
    name = next(name for name, (_, key) in _STORES.items() if key is None or getattr(settings, key))
    return _open(name, settings, ledger)


def open_store_of(push: PushRecord, settings: "Settings", ledger: Ledger) -> Store:
    """The store that holds a published revision. The recipe may name another one by now."""
    name = push.store or ("hub" if push.repo else "local")
    key = _STORES[name][1]
    return _open(name, settings.model_copy(update={key: push.repo} if key else {}), ledger)


def _open(name: str, settings: "Settings", ledger: Ledger) -> Store:
    return getattr(import_module(f"onsave.stores.{name}"), _STORES[name][0])(settings, ledger)
