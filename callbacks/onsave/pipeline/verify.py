"""Compares what the store holds now with what was published."""

from collections.abc import Iterator
from functools import cache

from onsave.ledger.ledger import Ledger
from onsave.ledger.view import Entry
from onsave.pipeline.identity import manifest_of
from onsave.settings.parse import stored_settings
from onsave.stores.manifest import MANIFEST
from onsave.stores.open import bound_hub_calls, open_store
from onsave.stores.store import Store


def verify_revisions(ledger: Ledger, entries: list[Entry]) -> Iterator[tuple[Entry, list[str]]]:
    """Each entry with the ways in which the head of its branch differs."""
    settings = stored_settings(ledger.read_run().settings)

    @cache
    def store_of(repo: str | None) -> Store:  # the recipe's destination may have changed along the way
        bound_hub_calls(there := settings.model_copy(update={"hub_model_id": repo}))
        return open_store(there, ledger)

    for entry in entries:
        yield entry, _differences(entry, store_of(entry.push.repo))


def _differences(entry: Entry, store: Store) -> list[str]:
    if (head := store.head(entry.save.revision)) is None:
        return ["the branch is missing"]
    if (manifest := manifest_of(entry) or head.manifest) is None:
        return [f"{MANIFEST} is missing or damaged"]
    found = store.digests(entry.save.revision, head.commit)
    differences = manifest.differences(found)
    if MANIFEST not in found:
        differences.append(f"{MANIFEST} is missing")
    elif head.manifest != manifest or manifest.save_id != entry.save.save_id:
        differences.append(f"{MANIFEST} differs")
    return differences
