"""The lane for work on this side of the network: the final model, trackers and retention."""

import time
from collections import defaultdict

from onsave.base import say
from onsave.base.errors import OnsaveError
from onsave.base.files import files_in, remove_folder
from onsave.checkpoints.export import export
from onsave.checkpoints.layout import is_weights_file
from onsave.ledger.ledger import Ledger
from onsave.ledger.view import RunView
from onsave.pipeline.backlog import FINAL_MODEL_NOTE, STATE_NOTE
from onsave.pipeline.retention import prune_checkpoints
from onsave.settings.run import Settings
from onsave.trackers import Scores, deliver

_DELIVERED_NOTE = "delivered"
_SECONDS_BETWEEN_DELIVERIES = 10
_SECONDS_AFTER_A_FAILURE = 300


class Chores:
    name = "chores"

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger = ledger
        self._settings = settings
        self._not_before: dict[str, float] = defaultdict(float)

    def advance(self, view: RunView, last_pass: bool) -> None:
        if (wanted := self._ledger.read_note(FINAL_MODEL_NOTE)) and "error" not in wanted:
            self._place_final_model(wanted["checkpoint"])
        self._drop_outdated_states(view)
        if self._settings.keep:
            prune_checkpoints(self._ledger.output_dir, self._settings.keep, view)
        for tracker in view.run.trackers:
            if last_pass or time.monotonic() >= self._not_before[tracker]:
                self._deliver(view, tracker)

    def _place_final_model(self, checkpoint: str) -> None:
        """Do what `save_model` does not do in a sharded run."""
        output_dir, scratch = self._ledger.output_dir, self._ledger.root / "final-model"
        try:
            remove_folder(scratch)
            with self._ledger.progress.beating():
                export(
                    output_dir / checkpoint,
                    scratch,
                    base=self._ledger.template,
                    dtype=self._settings.dtype,
                    max_shard_size=self._settings.max_shard_size,
                )
            for old in output_dir.glob("*.safetensors*"):
                if is_weights_file(old.name):  # or an earlier model's single file would hide the new shards
                    old.unlink()
            for name, path in files_in(scratch).items():
                (output_dir / name).parent.mkdir(exist_ok=True)
                path.replace(output_dir / name)
        except Exception as error:
            self._ledger.write_note(FINAL_MODEL_NOTE, {"checkpoint": checkpoint, "error": str(error)})
        else:
            self._ledger.write_note(FINAL_MODEL_NOTE, None)
        finally:
            remove_folder(scratch)

    def _drop_outdated_states(self, view: RunView) -> None:
        """Here and not among the uploads, or states would pile up behind a slow one."""
        sending = self._ledger.read_note(STATE_NOTE).get("sending")
        for entry in view.unsent_states[:-1]:
            if entry.save.save_id != sending:
                remove_folder(entry.state_pin)

    def _deliver(self, view: RunView, tracker: str) -> None:
        delivered = self._ledger.read_note(_DELIVERED_NOTE)
        known = set(delivered.get(tracker, []))
        fresh = {
            job.name: Scores(entry.step, job.benchmark, job.scores)
            for entry in view.current
            for job in entry.jobs.values()
            if job.state == "done" and job.name not in known
        }
        if not fresh:
            return
        try:
            deliver(tracker, view.run.trackers[tracker], list(fresh.values()))
        except OnsaveError as error:
            say.warning(f"{error}\nThe scores are safe, and `onsave sync` sends them to {tracker} again.")
            self._not_before[tracker] = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        else:
            self._ledger.write_note(_DELIVERED_NOTE, delivered | {tracker: [*known, *fresh]})
            self._not_before[tracker] = time.monotonic() + _SECONDS_BETWEEN_DELIVERIES
