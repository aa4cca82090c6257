"""Compares what the store holds now with what was published."""

from collections.abc import Iterator

from onsave.ledger.ledger import Ledger
from onsave.ledger.view import Entry
from onsave.settings.parse import stored_settings
from onsave.stores.manifest import MANIFEST, read_manifest
from onsave.stores.registry import open_store_of
from onsave.stores.store import Store


def verify_revisions(ledger: Ledger, entries: list[Entry]) -> Iterator[tuple[Entry, list[str]]]:
    """Each entry with the ways in which the head of its branch differs."""
    settings = stored_settings(ledger.read_run().settings)
    stores: list[Store] = []
    for entry in entries:
        if (store := next((store for store in stores if store.holds(entry.push)), None)) is None:
            stores.append(store := open_store_of(entry.push, settings, ledger))
            store.set_timeouts()
        yield entry, _differences(entry, store)


def _differences(entry: Entry, store: Store) -> list[str]:
    if (head := store.head(entry.save.revision)) is None:
        return ["the branch is missing"]
    if (manifest := read_manifest(entry.folder) or head.manifest) is None:
        return [f"{MANIFEST} is missing or damaged"]
    found = store.digests(entry.save.revision, head.commit)
    differences = manifest.differences(found)
    if MANIFEST not in found:
        differences.append(f"{MANIFEST} is missing")
    elif head.manifest != manifest or manifest.save_id != entry.save.save_id:
        differences.append(f"{MANIFEST} differs")
    return differences
