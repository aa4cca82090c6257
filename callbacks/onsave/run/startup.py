"""Brings a run's records up to date when training starts: for a new run, a restart, or a restart on an empty disk."""

import os
import uuid
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from onsave import trackers
from onsave.base.errors import OnsaveError
from onsave.base.files import files_in, remove_temporary_folders, whole_folder, write_json
from onsave.base.logging import logger
from onsave.benchmarks.resolve import resolve_benchmarks
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.listing import abandoned_saves, first_resumable_step, newest_first
from onsave.checkpoints.pin import pin
from onsave.checkpoints.stamp import STAMP, read_stamp
from onsave.jobs.schedulers import resolve_scheduler
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import RunRecord, SaveRecord, SkipKind
from onsave.ledger.view import Entry
from onsave.pipeline.intake import Intake
from onsave.pipeline.ownership import known_run_id
from onsave.pipeline.reconcile import retry_blocked
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings
from onsave.stores.manifest import Digest, Manifest, write_manifest
from onsave.stores.registry import open_store
from onsave.stores.store import Store, StoreUnavailable, with_timeout


def open_records(
    ledger: Ledger, settings: Settings, step: int, training_args: Any, cwd: Path | None
) -> tuple[Settings, Intake]:
    """On rank 0. Write the run's record, and return the settings with their benchmarks and scheduler resolved."""
    run_id = known_run_id(ledger)
    if ledger.exists():
        _close_previous_start(ledger)
        if step == 0 and training_args:  # a loop without a Trainer may still call `load`
            _warn_of_a_fresh_start(ledger)
    benchmarks = resolve_benchmarks(settings, ledger.objects)
    scheduler = resolve_scheduler(settings.scheduler) if benchmarks else settings.scheduler
    settings = settings.model_copy(update={"benchmarks": benchmarks, "scheduler": scheduler})
    ledger.write_run(
        RunRecord(
            run_id=run_id or uuid.uuid4().hex,
            settings=settings.stored(),
            cwd=str(cwd or Path.cwd()),
            trackers=trackers.locate(settings.report_to, training_args),
        )
    )
    intake = Intake(ledger)
    if run_id is None:
        intake.skip_existing(beyond=step)
    intake.adopt()
    return settings, intake


def _close_previous_start(ledger: Ledger) -> None:
    """Checkpoints that the previous start left unpublished keep that start's benchmarks, config and tokenizer."""
    if stored_settings(ledger.read_run().settings).publishes:
        Intake(ledger).adopt()
    ledger.final_model.remove()
    remove_temporary_folders(ledger.output_dir, of="checkpoint-*")
    retry_blocked(ledger)
    for entry in ledger.read().in_state("pending", "failed"):
        if ledger.template.is_dir() and entry.pin.exists() and not entry.template.exists():
            pin(ledger.template, files_in(ledger.template), entry.template)


def _warn_of_a_fresh_start(ledger: Ledger) -> None:
    ours = [entry for entry in ledger.read().current if entry.skip_kind is not SkipKind.NOT_OURS]
    if reached := max((entry.step for entry in ours), default=0):
        logger.warning(
            f"{ledger.output_dir} holds a run that reached step {reached}, and training starts again from 0. "
            "Each step that is saved again supersedes the earlier one.\n"
            "To resume that run, add auto_resume. For a new one, use another output_dir and hub_model_revision."
        )


def fetch_state(ledger: Ledger, settings: Settings) -> None:
    """On every rank, for `resume_from_hub`. Download the training state, unless a checkpoint on disk is as new."""
    if not (store := open_store(settings, ledger)).is_remote:
        return  # preflight reports it
    ranks.on_all_without_timeout(lambda: _fetch_state(ledger, settings, store) if ranks.is_main() else None)
    # Where the nodes share no disk, each needs a copy.
    is_first_on_its_node = os.environ.get("LOCAL_RANK") == "0" and not ranks.is_main()
    needs_a_copy = is_first_on_its_node and not ledger.exists()
    ranks.on_all_without_timeout(lambda: _fetch_state(ledger, settings, store) if needs_a_copy else None)


def _fetch_state(ledger: Ledger, settings: Settings, store: Store) -> None:
    folders, branch = newest_first(ledger.output_dir), settings.state_branch
    on_disk = first_resumable_step(folders)
    try:
        head = with_timeout(settings.hub_timeout, lambda: store.head(branch))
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
        raise OnsaveError(f"{branch} on {store.location} has no valid manifest. Delete it to train from the start.")
    if known_run_id(ledger) not in (None, manifest.run_id):
        return
    if on_disk is None or (on_disk < manifest.step and manifest.save_id not in abandoned_saves(folders)):
        _download_state(store, branch, head.commit, manifest, ledger.output_dir)
    if not ledger.exists():
        _rebuild_records(ledger, settings, store, manifest.run_id)


def _download_state(store: Store, branch: str, commit: str, manifest: Manifest, output_dir: Path) -> None:
    logger.info(f"downloading the training state of step {manifest.step} from {store.location}.")
    with whole_folder(layout.folder_of(output_dir, manifest.step)) as folder:
        store.download(branch, commit, manifest.files, folder)
        for name, digest in manifest.files.items():
            if Digest.of_file(folder / name) != digest:
                raise OnsaveError(
                    f"{name} in the training state on {store.location} differs from its manifest, so it is not used. "
                    "Start again to repeat the download, or delete that branch to train from the start."
                )
        if stamp := read_stamp(folder):  # it also lists files that were not uploaded, such as PEFT's model card
            sent = {name: size for name, size in stamp.files.items() if name in manifest.files}
            write_json(folder / STAMP, asdict(replace(stamp, files=sent)))


def _rebuild_records(ledger: Ledger, settings: Settings, store: Store, run_id: str) -> None:
    for branch in filter(settings.is_step_branch, with_timeout(settings.hub_timeout, store.branches)):
        head = with_timeout(settings.hub_timeout, partial(store.head, branch))
        if head and (found := head.manifest) and found.run_id == run_id:
            save = SaveRecord(step=found.step, save_id=found.save_id, saved_at=found.saved_at, revision=branch)
            entry = Entry(ledger.folder_of(save.step, save.save_id), save)
            write_manifest(entry.folder, found)
            ledger.write_push(entry, store.record_of(branch, head.commit))
            ledger.write_save(save)
    ledger.write_run(RunRecord(run_id=run_id, settings={}, cwd=str(Path.cwd())))
    logger.info("the scores of earlier steps were on the old disk. `onsave bench` measures them again.")
