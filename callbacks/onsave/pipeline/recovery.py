"""Carries a run over to an empty disk, from what the Hub holds."""

from functools import partial
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger
from onsave.checkpoints.state.listing import abandoned_saves, first_resumable_step, newest_first
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import RunRecord, SaveRecord
from onsave.ledger.view import Entry
from onsave.pipeline.deadline import within
from onsave.pipeline.identity import known_run_id
from onsave.pipeline.publish import Publisher
from onsave.pipeline.training_state import download_state
from onsave.settings.run import Settings
from onsave.stores.open import open_hub
from onsave.stores.store import StoreUnavailable


def fetch_state(ledger: Ledger, settings: Settings) -> None:
    """Download the Hub's training state, unless a checkpoint on disk is as new."""
    hub, folders = open_hub(settings), newest_first(ledger.output_dir)
    on_disk = first_resumable_step(folders)
    try:
        head = within(settings.hub_timeout, lambda: hub.head(settings.state_branch))
    except StoreUnavailable as error:
        if on_disk is None:
            raise OnsaveError(
                f"there is no checkpoint on disk, and the Hub could not be asked for one: {error}.\n"
                "Start again when it answers, or turn resume_from_hub off to train from the start."
            ) from None
        logger.warning(f"the Hub could not be asked for a newer training state: {error}.")
        return
    if head is None or head.blank:
        return
    if (manifest := head.manifest) is None:
        raise OnsaveError(f"{settings.state_branch} on {hub.repo} has no valid manifest. Delete it to start anew.")
    if known_run_id(ledger) not in (None, manifest.run_id):
        return
    if on_disk is None or (on_disk < manifest.step and manifest.save_id not in abandoned_saves(folders)):
        download_state(hub, head.commit, manifest, ledger.output_dir)
    if not ledger.exists():
        _rebuild_records(ledger, settings, manifest.run_id)


def _rebuild_records(ledger: Ledger, settings: Settings, run_id: str) -> None:
    hub = open_hub(settings)
    publisher = Publisher(ledger, settings, hub, run_id)
    for branch in filter(settings.is_step_branch, within(settings.hub_timeout, hub.branches)):
        head = within(settings.hub_timeout, partial(hub.head, branch))
        if head and (found := head.manifest) and found.run_id == run_id:
            save = SaveRecord(step=found.step, save_id=found.save_id, saved_at=found.saved_at, revision=branch)
            entry = Entry(ledger.folder_of(save.step, save.save_id), save)
            ledger.write_push(entry, publisher.record_of(entry, head.commit, found, {}))
            ledger.write_save(save)
    ledger.write_run(RunRecord(run_id=run_id, settings={}, cwd=str(Path.cwd())))
    logger.info("the scores of earlier steps were on the old disk. `onsave bench` measures them again.")
