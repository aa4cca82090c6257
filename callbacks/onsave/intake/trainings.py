"""Decides which training new saves belong to. This writes nothing."""

from contextlib import suppress
from pathlib import Path

from onsave.base.files import id_of
from onsave.ledger.records import Parent, RunRecord, TrainingRecord
from onsave.ledger.save import Save
from onsave.ledger.view import RunView
from onsave.stores.manifest import read_manifest


def training_after(view: RunView, run: RunRecord, step: int, is_resumed: bool) -> TrainingRecord:
    """The training that goes on after this step. That is the present one, unless training went back or changed.

    Without `is_resumed`, it is not known where the weights came from. Then a step back counts as a fresh start.
    """
    present, tip = view.context.training, view.last_trained()
    resumed = next((save for save in view.saves_at(step)[-1:] if save.origin == "run"), None)
    goes_on = step >= (tip.step if tip else 0) and not (resumed and resumed.abandoned and is_resumed)
    newest = next(reversed(view.trainings.values()), None)
    if newest and not present:  # it has only checkpoints of an earlier run, which a resume may claim
        return newest
    if not (present and step and (goes_on or is_resumed)):
        return new_training(view, run)
    if goes_on and present == newest and (present.seed, present.settings) == _seed_and_settings(run):
        return present
    earlier = view.trainings[resumed.record.training] if resumed and not goes_on else present
    return new_training(view, run, earlier, step, resumed if is_resumed else None)


def new_training(
    view: RunView, run: RunRecord, earlier: TrainingRecord | None = None, step: int = 0, parent: Save | None = None
) -> TrainingRecord:
    """It keeps the history of `earlier` up to `step`. Without one, it is a fresh start."""
    kept = {**earlier.ancestors, earlier.training_id: step} if earlier else {}
    sequence = max([next_sequence(view), *(each.sequence + 1 for each in view.trainings.values())])
    seed, settings = _seed_and_settings(run)
    return TrainingRecord(
        training_id=id_of([run.run_id, run.output_dir, sequence, kept])[:12],  # two processes that agree get one id
        sequence=sequence,
        parent=Parent(save_id=parent.record.save_id, step=parent.step)
        if parent
        else None
        if earlier
        else _revision_of(run),
        ancestors={name: min(last, step) for name, last in kept.items()},
        seed=seed,
        settings=settings,
    )


def next_sequence(view: RunView) -> int:
    return max(view.last_sequence, view.run.lost_up_to) + 1


def _seed_and_settings(run: RunRecord) -> tuple[int | None, str]:
    seed, others = (
        run.arguments.get("seed"),
        {key: value for key, value in run.arguments.items() if not key.endswith("seed")},
    )
    return seed if isinstance(seed, int) else None, id_of(others) if others else ""


def _revision_of(run: RunRecord) -> Parent | None:
    """The revision that the starting model is, if its folder has a manifest."""
    with suppress(OSError, ValueError):
        if (model := run.arguments.get("model")) and (manifest := read_manifest(Path(run.cwd, str(model)))):
            return Parent(save_id=manifest.save_id, step=manifest.step, run_id=manifest.run_id)
    return None
