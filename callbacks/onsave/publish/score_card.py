"""Keeps the run's scores in the repo (`score_card`, `best_branch`), and takes them up again on an empty disk."""

import math
import time
from dataclasses import replace

from onsave.base.errors import OnsaveError
from onsave.base.files import DamagedFile
from onsave.base.logging import counted, logger
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import CurrentBenchmark, FrontPageNote
from onsave.ledger.view import Entry, RunView
from onsave.publish.model_card import score_table, with_table
from onsave.publish.ownership import writable_head
from onsave.publish.retention import best_revision
from onsave.settings.run import Settings
from onsave.stores.manifest import Digest
from onsave.stores.store import CARD, Store, card_text, with_timeout
from onsave.stores.stored_scores import StoredScores, StoredStep, read_scores, scores_file

_SECONDS_BETWEEN_CARDS = 300  # the Hub limits commits by the hour, and checkpoints come first


class FrontPage:
    """Updates the score table in the store's README (`score_card`) and the best branch (`best_branch`)."""

    def __init__(self, ledger: Ledger, settings: Settings, store: Store) -> None:
        self._ledger = ledger
        self._settings = settings
        self._store = store
        self._card_written = -math.inf

    def update(self, view: RunView, last_pass: bool) -> None:
        if self._settings.best_branch:
            self._point_at_best(view)
        if self._settings.score_card and (last_pass or time.monotonic() - self._card_written > _SECONDS_BETWEEN_CARDS):
            self._write_card(view)

    def _point_at_best(self, view: RunView) -> None:
        best, written = (
            best_revision(view, self._settings, self._store),
            self._ledger.front_page.read() or FrontPageNote(),
        )
        branch = f"{self._settings.prefix}-best"
        if best is None and written.best:  # its step was abandoned, or its benchmark was changed
            if (head := self._store.head(branch)) and head.commit == written.best:
                self._store.delete(branch)
                logger.debug(f"deleted {branch}, because no step has a current score")
            self._ledger.front_page.write(replace(written, best=None))
        elif best and best.push.commit and best.push.commit != written.best:
            writable_head(self._store, branch, self._ledger, self._settings, view.run.run_id)
            self._store.point(branch, best.save.revision, best.push.commit)
            self._ledger.front_page.write(replace(written, best=best.push.commit))
            logger.debug(f"pointed {branch} at step {best.step}")

    def _write_card(self, view: RunView) -> None:
        written = self._ledger.front_page.read() or FrontPageNote()
        if not (written.card or any(entry.all_scores() for entry in view.curve)):
            return
        scores = StoredScores.of(view, self._settings, self._store)
        if (digest := Digest.of(self._store.location.encode() + scores.encode()).sha256[:16]) != written.card:
            names = (CARD, scores_file(self._settings.prefix))
            self._store.edit_front_page(names, lambda files: self._edited(files, scores))
            self._ledger.front_page.write(replace(written, card=digest))
            self._card_written = time.monotonic()

    def _edited(self, files: dict[str, bytes], scores: StoredScores) -> dict[str, bytes]:
        if (name := scores_file(self._settings.prefix)) in files:
            try:
                scores = scores.with_earlier(StoredScores.parse(files[name], f"{name} in {self._store.location}"))
            except DamagedFile as error:
                logger.warning(f"{error}. It is written again, with the scores on this disk.")
        table = score_table(scores.view(self._store)) or "There are no current scores yet.\n"
        card = with_table(card_text(files.get(CARD, b""), self._store), self._settings.prefix, table).encode()
        # The local store is beside the records, which have the scores.
        return {CARD: card, name: scores.encode()} if self._store.is_remote else {CARD: card}


def scores_in_repo(store: Store, settings: Settings) -> StoredScores | None:
    """For the training process. Scores that cannot be read do not stop a resume."""
    try:
        return with_timeout(settings.hub_timeout, lambda: read_scores(store, settings.prefix))
    except OnsaveError as error:
        logger.warning(f"the scores in {store.description} could not be read: {error}")
        return None


def take_up_scores(
    ledger: Ledger, settings: Settings, store: Store, stored: StoredScores | None, branches: dict[str, str]
) -> None:
    """Record the stored scores that this disk lacks.

    A score keeps its definition, so it counts only for as long as that is the benchmark's current one.
    """
    view, count = ledger.read(), 0
    entries = {entry.step: entry for entry in view.current}
    stored = stored if stored and stored.run_id == view.run.run_id else None
    for name, definition in stored.benchmarks.items() if stored else ():
        if name not in view.benchmarks:  # the start of training then sets those of its recipe
            ledger.write_current_benchmark(CurrentBenchmark(benchmark=name, plan="", definition=definition))
    for step in stored.steps if stored else ():
        if step.step not in entries and not step.abandoned:  # its branch was deleted, but it is on the curve
            entries[step.step] = entry = Entry(ledger.folder_of(step.step, step.save_id), step.save_record(settings))
            ledger.write_push(entry, step.push_record(store, is_there=branches.get(str(step.revision)) == step.commit))
            ledger.write_save(entry.save)
        if (known := entries.get(step.step)) and known.save.save_id == step.save_id:
            count += _complete(ledger, known, step)
    if count:
        logger.info(f"took the scores of {counted(count, 'step')} from the repo. `onsave bench` measures missing ones.")
    elif settings.benchmarks:
        logger.info("the scores of earlier steps were on the other disk. `onsave bench` measures them again.")


def _complete(ledger: Ledger, entry: Entry, stored: StoredStep) -> bool:
    """Returns whether the entry got a score."""
    lacking = {name: getattr(stored, name) for name in ("tokens", "epoch", "loss") if getattr(entry.save, name) is None}
    if (save := replace(entry.save, **lacking)) != entry.save:
        ledger.write_save(save)
    if entry.push.commit != stored.commit:
        return False
    jobs = [job for name, job in stored.job_records().items() if name not in entry.job_records]
    for job in jobs:  # without a name, because its folder and its log are not on this disk
        ledger.write_job(entry, job)
    return bool(jobs)
