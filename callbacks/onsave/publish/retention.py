"""Applies `keep` to checkpoint folders, and `keep_revisions` to the store."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onsave.base.files import remove_folder
from onsave.base.logging import logger
from onsave.base.ranking import best_first
from onsave.checkpoints import layout
from onsave.checkpoints.identity import entry_of
from onsave.checkpoints.listing import first_resumable_step, newest_first
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import UNFINISHED
from onsave.ledger.view import Entry, RunView, parts_of
from onsave.settings.run import Keep, Settings, is_due
from onsave.stores.store import Store

Reasons = list[str]  # why something is kept; without any, it is deleted

_settled: dict[Path, object] = {}  # by output folder: what `prune_checkpoints` last found nothing to delete for


@dataclass(frozen=True)
class Candidate:
    step: int
    score: float | None = None
    protected: str = ""  # why it is kept whatever the policy says


def why_kept(candidates: Sequence[Candidate], keep: Keep) -> dict[int, Reasons]:
    """By step. Candidates come in the order of their saving, and the newest always stays."""
    reasons = {each.step: [each.protected] if each.protected else [] for each in candidates}
    for each in candidates[-(keep.last or 1) :]:
        reasons[each.step].append(f"last: {keep.last}" if keep.last else "it is the newest")
    for step in reasons:
        if keep.every and step % keep.every == 0:
            reasons[step].append(f"every: {keep.every}")
    scores = {each.step: each.score for each in candidates}
    for place, step in enumerate(best_first(scores, keep.mode)[: keep.best or 0], 1):
        reasons[step].append(f"best: number {place} by {keep.by}, with {scores[step]:.4g}")
    return reasons


def why_checkpoints_are_kept(output_dir: Path, keep: Keep, view: RunView | None) -> dict[Path, Reasons]:
    """Every folder, oldest first. A run that publishes nothing has no view."""
    everything = newest_first(output_dir)
    entries = {entry.step: entry for entry in view.current} if view else {}
    # A folder without a record is still being saved: it is not deleted, and takes no other's place.
    folders = {step: folder for step, folder in everything.items() if view is None or step in entries}
    candidates = [_candidate(entries[step], keep, view) if view else Candidate(step) for step in reversed(folders)]
    reasons = why_kept(candidates, keep)
    if (resumable := first_resumable_step(folders)) is not None:
        reasons[resumable].append("training would resume from it")
        if (best := _trainers_best(folders[resumable])) in reasons:
            reasons[best].append("it is the Trainer's own best")
    for step, folder in folders.items():
        if view and not reasons[step] and not entry_of(folder, step, [entries[step]]):
            reasons[step].append("it has been saved again since it was recorded")
    return {everything[step]: reasons.get(step, ["it has no record yet"]) for step in reversed(everything)}


def why_revisions_are_kept(view: RunView, settings: Settings, store: Store) -> list[tuple[Entry, Reasons]]:
    """Empty if there is no policy for revisions."""
    if (keep := settings.keep_revisions) is None:
        return []
    ours = {e.step: e for e in sorted(_in_this_store(view, settings, store), key=lambda entry: entry.save.saved_at)}
    reasons = why_kept([_candidate(entry, keep, view) for entry in ours.values()], keep)
    if best := best_revision(view, settings, store):
        reasons[best.step].append(f"{settings.prefix}-best points at it")
    return [(entry, reasons[step]) for step, entry in ours.items()]


def best_revision(view: RunView, settings: Settings, store: Store) -> Entry | None:
    if (ranking := settings.best_branch) is None:
        return None
    ours = {entry.step: entry for entry in _in_this_store(view, settings, store)}
    order = best_first({step: entry.score(ranking.by) for step, entry in ours.items()}, ranking.mode)
    return ours[order[0]] if order else None


def prune_checkpoints(output_dir: Path, keep: Keep, view: RunView | None) -> list[Path]:
    """Returns the folders that were deleted. While the records and the folders' names stay the same, none is opened."""
    records = [(entry.save.save_id, _candidate(entry, keep, view)) for entry in view.current] if view else None
    situation = (keep, records, {path.name for path in output_dir.iterdir()})
    if view and _settled.get(output_dir) == situation:
        return []
    surplus = [folder for folder, reasons in why_checkpoints_are_kept(output_dir, keep, view).items() if not reasons]
    delete_checkpoints(surplus)
    _settled[output_dir] = None if surplus else situation
    return surplus


def delete_checkpoints(folders: list[Path]) -> None:
    for folder in folders:
        remove_folder(folder)
        logger.debug(f"deleted {folder}, which the keep policy does not keep")


def prune_revisions(ledger: Ledger, view: RunView, settings: Settings, store: Store) -> None:
    for entry in [entry for entry, reasons in why_revisions_are_kept(view, settings, store) if not reasons]:
        head = store.head(entry.save.revision)
        if head and head.commit == entry.push.commit:  # leave a branch that somebody else has committed to
            store.delete(entry.save.revision)
            logger.debug(f"deleted the revision {entry.save.revision}, which keep_revisions does not keep")
        ledger.write_push(entry, replace(entry.push, state="pruned"))


def _candidate(entry: Entry, keep: Keep, view: RunView) -> Candidate:
    score = entry.score(keep.by) if keep.by else None
    if entry.state not in ("published", "pruned") and not entry.is_off_cadence:
        return Candidate(entry.step, score, f"it is {entry.state}, and not published")
    if any(job.state in UNFINISHED for job in entry.jobs.values()):
        return Candidate(entry.step, score, "a job of it has not ended")
    if keep.best and score is None and not _is_left_out(entry, str(keep.by), view):
        reason = f"it has no current {keep.by}, and might be the best"
        if names := [name for name in _benchmarks_of(str(keep.by), view) if name not in entry.jobs]:
            reason += f". No job is planned: run `onsave bench --benchmark {names[0]}`, or change `by`"
        return Candidate(entry.step, score, reason)
    return Candidate(entry.step, score)


def _is_left_out(entry: Entry, by: str, view: RunView) -> bool:
    """Whether `every`, `publish_every` or a dropped benchmark rules out that the step gets this score."""
    every = {each["name"]: each.get("every") for each in view.run.settings.get("benchmarks", [])}
    return entry.is_off_cadence or any(
        _is_dropped(entry, name, view)
        or (name not in entry.jobs and not is_due(every.get(name), entry.step, entry.save.last))
        for name in _benchmarks_of(by, view)
    )


def _benchmarks_of(by: str, view: RunView) -> list[str]:
    return [part.partition("/")[0] for part in parts_of(by, view.averages)]


def _is_dropped(entry: Entry, benchmark: str, view: RunView) -> bool:
    """Not if only this job was cancelled, or if the step has an outdated score: it may be scored again."""
    job, current = entry.jobs.get(benchmark), view.benchmarks.get(benchmark)
    return bool(current and current.cancelled and job and job.state == "cancelled" and not job.previous)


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
