"""Applies `keep` to checkpoint folders, and `keep_revisions` to the store."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onsave.base.files import remove_folder
from onsave.base.logging import logger
from onsave.base.ranking import best_first
from onsave.checkpoints import layout
from onsave.checkpoints.listing import first_resumable_step, newest_first
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import UNFINISHED
from onsave.ledger.view import Entry, RunView
from onsave.pipeline.intake import entry_of
from onsave.settings.run import Keep, Settings
from onsave.stores.store import Store


@dataclass(frozen=True)
class Candidate:
    step: int
    score: float | None = None
    protected: bool = False  # kept whatever the policy says


def steps_to_delete(candidates: Sequence[Candidate], keep: Keep) -> list[int]:
    """The steps that no rule keeps. Candidates come in the order of their saving, and the newest always stays."""
    kept = {candidate.step for candidate in candidates[-(keep.last or 1) :]}
    kept |= {candidate.step for candidate in candidates if candidate.protected}
    kept |= {candidate.step for candidate in candidates if keep.every and candidate.step % keep.every == 0}
    kept |= set(best_first({candidate.step: candidate.score for candidate in candidates}, keep.mode)[: keep.best or 0])
    return [candidate.step for candidate in candidates if candidate.step not in kept]


def surplus_checkpoints(output_dir: Path, keep: Keep, view: RunView | None) -> list[Path]:
    """The folders that the policy does not keep. A run that publishes nothing has no view."""
    folders = newest_first(output_dir)
    entries = {entry.step: entry for entry in view.current} if view else {}
    if view:  # a folder without a record is still being saved: it is not deleted, and takes no other's place
        folders = {step: folder for step, folder in folders.items() if step in entries}
    resumable = first_resumable_step(folders)
    needed = {resumable, _trainers_best(folders[resumable]) if resumable is not None else None}
    candidates = [_candidate(entries[step], keep) if view else Candidate(step) for step in reversed(folders)]
    surplus = [step for step in steps_to_delete(candidates, keep) if step not in needed]
    # A folder that has been saved again since is not what its record describes.
    return [folders[step] for step in surplus if view is None or entry_of(folders[step], step, [entries[step]])]


def surplus_revisions(view: RunView, settings: Settings, store: Store) -> list[Entry]:
    if (keep := settings.keep_revisions) is None:
        return []
    ours = {e.step: e for e in sorted(_in_this_store(view, settings, store), key=lambda entry: entry.save.saved_at)}
    surplus = steps_to_delete([_candidate(entry, keep) for entry in ours.values()], keep)
    best = best_revision(view, settings, store)
    return [ours[step] for step in surplus if ours[step] is not best]


def best_revision(view: RunView, settings: Settings, store: Store) -> Entry | None:
    if (ranking := settings.best_branch) is None:
        return None
    ours = {entry.step: entry for entry in _in_this_store(view, settings, store)}
    order = best_first({step: entry.score(ranking.by) for step, entry in ours.items()}, ranking.mode)
    return ours[order[0]] if order else None


def prune_checkpoints(output_dir: Path, keep: Keep, view: RunView | None) -> list[Path]:
    """Returns the folders that were deleted."""
    for folder in (surplus := surplus_checkpoints(output_dir, keep, view)):
        remove_folder(folder)
        logger.debug(f"deleted {folder}, which the keep policy does not keep")
    return surplus


def prune_revisions(ledger: Ledger, view: RunView, settings: Settings, store: Store) -> None:
    for entry in surplus_revisions(view, settings, store):
        head = store.head(entry.save.revision)
        if head and head.commit == entry.push.commit:  # leave a branch that somebody else has committed to
            store.delete(entry.save.revision)
            logger.debug(f"deleted the revision {entry.save.revision}, which keep_revisions does not keep")
        ledger.write_push(entry, replace(entry.push, state="pruned"))


def _candidate(entry: Entry, keep: Keep) -> Candidate:
    score = entry.score(keep.by) if keep.by else None
    unpublished = entry.state not in ("published", "pruned") and not entry.is_off_cadence
    has_unfinished_job = any(job.state in UNFINISHED for job in entry.jobs.values())
    # Its job failed or gave no such metric, or its score cannot be compared: it might be the best.
    unranked = bool(keep.best) and score is None and str(keep.by).partition("/")[0] in entry.jobs
    return Candidate(entry.step, score, protected=unpublished or has_unfinished_job or unranked)


def _in_this_store(view: RunView, settings: Settings, store: Store) -> list[Entry]:
    """Leaves out what was published before the recipe's repo or prefix was changed."""
    ours = [entry for entry in view.entries if entry.is_ours and settings.is_step_branch(entry.save.revision)]
    return [entry for entry in ours if store.holds(entry.push)]


def _trainers_best(newest: Path) -> int | None:
    """The step that `load_best_model_at_end` will want."""
    try:
        return json.loads((newest / layout.TRAINER_STATE).read_bytes()).get("best_global_step")
    except (OSError, ValueError):
        return None
