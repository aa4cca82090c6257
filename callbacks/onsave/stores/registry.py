"""Opens the store that a run's settings name. To add a store, write its module and add it to `_STORES`."""

from importlib import import_module
from typing import TYPE_CHECKING

from onsave.ledger.ledger import Ledger
from onsave.ledger.place import Place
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
    return getattr(import_module(f"onsave.stores.{name}"), _STORES[name][0])(settings, ledger)


def open_store_of(place: Place, settings: "Settings", ledger: Ledger) -> Store:
    """The store that holds a published revision. The recipe may name another one by now."""
    return open_store(settings.model_copy(update={"hub_model_id": place.repo}), ledger)


def pretrained_name(place: Place, ledger: Ledger) -> tuple[str, str]:
    """The name and the revision that `from_pretrained` takes. The revision is empty for a folder."""
    return (place.repo, place.version) if place.repo else (str(ledger.root / place.uri), "")
