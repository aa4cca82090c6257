"""Which run a folder or a branch belongs to."""

from contextlib import suppress

from onsave.base.files import UnreadableFile
from onsave.ledger.ledger import Ledger
from onsave.ledger.view import Entry
from onsave.stores.manifest import MANIFEST, Manifest
from onsave.stores.store import Head


def known_run_id(ledger: Ledger) -> str | None:
    """From the run's record or, if that is gone, from the manifest of anything that it published."""
    if ledger.exists():
        return ledger.read_run().run_id
    for path in ledger.steps.glob(f"*/*/{MANIFEST}"):
        with suppress(UnreadableFile):
            return Manifest.parse(path.read_bytes(), str(path)).run_id
    return None


def manifest_of(entry: Entry) -> Manifest | None:
    """Our own copy of the manifest that was published."""
    try:
        return Manifest.parse((entry.folder / MANIFEST).read_bytes(), MANIFEST)
    except (FileNotFoundError, UnreadableFile):
        return None


def is_foreign(head: Head, run_id: str | None) -> bool:
    return not head.blank and (head.manifest is None or head.manifest.run_id != run_id)


def clash_message(branches: list[str]) -> str:
    return (
        f"{', '.join(branches)} {'belongs' if len(branches) == 1 else 'belong'} to another run. "
        "Choose another hub_model_revision, or set overwrite_hub_revision: true."
    )
