"""Which run a folder or a branch belongs to."""

from onsave.base.errors import OnsaveError
from onsave.ledger.ledger import Ledger
from onsave.settings.run import Settings
from onsave.stores.manifest import MANIFEST, read_manifest
from onsave.stores.store import Head, Store


def known_run_id(ledger: Ledger) -> str | None:
    """From the run's record or, if that is gone, from the manifest of anything that it published."""
    if ledger.exists():
        return ledger.read_run().run_id
    manifests = (read_manifest(path.parent) for path in ledger.steps.glob(f"*/*/{MANIFEST}"))
    return next((manifest.run_id for manifest in manifests if manifest), None)


def belongs_to_another_run(head: Head, run_id: str | None) -> bool:
    return not head.blank and (head.manifest is None or head.manifest.run_id != run_id)


def conflict_message(branches: list[str]) -> str:
    return (
        f"{', '.join(branches)} {'belongs' if len(branches) == 1 else 'belong'} to another run. "
        "Choose another hub_model_revision, or set overwrite_hub_revision: true."
    )


def writable_head(store: Store, branch: str, settings: Settings, run_id: str) -> Head | None:
    """The branch's head. Raises if this run may not write to the branch."""
    head = store.head(branch)
    if head and not settings.overwrite_hub_revision and belongs_to_another_run(head, run_id):
        raise OnsaveError(conflict_message([branch]))
    return head
