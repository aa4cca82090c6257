"""Compares what the store holds now with what was published."""

from collections.abc import Iterator

from onsave.ledger.ledger import Ledger
from onsave.ledger.save import Save
from onsave.settings.parse import stored_settings
from onsave.stores.manifest import MANIFEST, read_manifest
from onsave.stores.registry import open_store_of
from onsave.stores.store import Store


def verify_revisions(ledger: Ledger, saves: list[Save]) -> Iterator[tuple[Save, list[str]]]:
    """Each save with the ways in which the head of its branch differs."""
    settings = stored_settings(ledger.read_run().settings)
    stores: list[Store] = []
    for save in saves:
        if (store := next((store for store in stores if store.holds(save.place)), None)) is None:
            stores.append(store := open_store_of(save.place, settings, ledger))
            store.set_timeouts()
        yield save, _differences(save, store)


def _differences(save: Save, store: Store) -> list[str]:
    if (head := store.head(save.record.revision)) is None:
        return ["the branch is missing"]
    if (manifest := read_manifest(save.folder) or head.manifest) is None:
        return [f"{MANIFEST} is missing or damaged"]
    found = store.digests(save.record.revision, head.commit)
    differences = manifest.differences(found)
    if MANIFEST not in found:
        differences.append(f"{MANIFEST} is missing")
    elif head.manifest != manifest or manifest.save_id != save.record.save_id:
        differences.append(f"{MANIFEST} differs")
    return differences
