"""Chooses a run's store. The Hub client is imported only by runs that use it."""

from typing import TYPE_CHECKING

from onsave.ledger.ledger import Ledger
from onsave.settings.run import Settings
from onsave.stores.local import LocalStore
from onsave.stores.store import Store

if TYPE_CHECKING:
    from onsave.stores.hub import HubStore


def open_store(settings: Settings, ledger: Ledger) -> Store:
    return open_hub(settings) if settings.hub_model_id else LocalStore(ledger.revisions)


def open_hub(settings: Settings) -> "HubStore":
    from onsave.stores.hub import HubStore

    return HubStore(str(settings.hub_model_id), token=settings.token, private=settings.hub_private_repo)


def bound_hub_calls(settings: Settings) -> None:
    """For onsave's own processes only."""
    if settings.hub_model_id:
        from onsave.stores.hub_faults import bound_every_call

        bound_every_call(settings.hub_timeout)
