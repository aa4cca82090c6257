"""The lane for work that needs neither the store nor a scheduler: the final model, `keep`, and the trackers."""

import re
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from onsave.base.errors import OnsaveError
from onsave.base.files import remove_folder
from onsave.base.logging import logger
from onsave.ledger.events import scored_event
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import UNFINISHED, StateUpload
from onsave.ledger.view import Entry, RunView
from onsave.publish.retention import prune_checkpoints
from onsave.settings.run import Settings
from onsave.trackers.delivery import deliver
from onsave.trackers.tracker import Scores
from onsave.worker import final_model

_SECONDS_BETWEEN_DELIVERIES = 10
_SECONDS_AFTER_A_FAILURE = 300


class MaintenanceLane:
    name = "chores"  # earlier releases share the lease file of this name
    label = "the work on the final model, keep or the trackers"

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger = ledger
        self._settings = settings
        self._not_before: dict[str, float] = defaultdict(float)
        self._without_export: set[Path] = set()

    def advance(self, view: RunView, last_pass: bool) -> None:
        final_model.export_if_ready(self._ledger, self._settings)
        self._drop_outdated_states(view)
        self._remove_used_exports(view)
        if self._settings.keep:
            prune_checkpoints(self._ledger.output_dir, self._settings.keep, view)
        for tracker in view.run.trackers:
            if last_pass or time.monotonic() >= self._not_before[tracker]:
                self._deliver(view, tracker)

    def _drop_outdated_states(self, view: RunView) -> None:
        """Only the newest training state is uploaded. This lane removes the others, also during a slow upload."""
        sending = (self._ledger.state_upload.read() or StateUpload()).sending
        for entry in view.unsent_states[:-1]:
            if entry.save.save_id != sending:
                remove_folder(entry.state_pin)
                logger.debug(f"dropped the training state of step {entry.step}, because a newer one is saved")

    def _remove_used_exports(self, view: RunView) -> None:
        for entry in view.entries:
            is_in_use = any(job.state in UNFINISHED for job in entry.jobs.values())
            if (entry.push.commit or entry.superseded) and not is_in_use and entry.folder not in self._without_export:
                remove_folder(entry.export)
                self._without_export.add(entry.folder)

    def _deliver(self, view: RunView, tracker: str) -> None:
        delivered = self._ledger.read_delivered()
        known = set(delivered.get(tracker, []))
        fresh = {
            key: Scores(entry.step, benchmark, scores)
            for entry in view.curve
            for benchmark, scores in entry.all_scores().items()
            if not entry.has_scores_from_repo(benchmark)  # they were sent from the other disk
            if (key := _delivery_key(entry, benchmark)) not in known
        }
        if not fresh:
            return
        try:
            deliver(tracker, self._address(view, tracker), list(fresh.values()))
        except OnsaveError as error:
            logger.warning(f"{error}\nThe scores are safe, and `onsave sync` sends them to {tracker} again.")
            self._not_before[tracker] = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        else:
            self._ledger.write_delivered(delivered | {tracker: [*known, *fresh]})
            self._not_before[tracker] = time.monotonic() + _SECONDS_BETWEEN_DELIVERIES

    def _address(self, view: RunView, tracker: str) -> dict[str, Any]:
        """A tracker's files that are inside the output folder have moved with it."""
        address, here = view.run.trackers[tracker], str(self._ledger.output_dir.resolve())
        if view.run.output_dir in ("", here):
            return address
        inside = re.compile(rf"^(\w+:/*?)?{re.escape(view.run.output_dir)}(?=/|$)")  # a path, or a URL of a file
        return {
            key: inside.sub(lambda match: (match[1] or "") + here, value) if isinstance(value, str) else value
            for key, value in address.items()
        }


def _delivery_key(entry: Entry, benchmark: str) -> str:
    """An average has no job."""
    job = entry.scored_job(benchmark)
    return job.name if job and job.name else scored_event(entry, benchmark)["id"]
