"""Chooses a run's store."""

from onsave.ledger.ledger import Ledger
from onsave.settings.run import Settings
from onsave.stores.local import LocalStore
from onsave.stores.store import Store


def open_store(settings: Settings, ledger: Ledger) -> Store:
    if settings.hub_model_id is None:
        return LocalStore(ledger.revisions)
    from onsave.stores.hub import HubStore

    return HubStore(settings.hub_model_id, token=settings.token, private=settings.hub_private_repo)
