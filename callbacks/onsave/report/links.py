"""Where a revision or a job's log can be opened."""

import os
from pathlib import Path
from urllib.parse import quote

from onsave.ledger.view import Entry, RunView
from onsave.report.curves import Slot

Place = str | Path | None  # a web address, a local path, or nothing to open


def revision_of(view: RunView, entry: Entry) -> Place:
    url = entry.push.url or ""
    if entry.state == "published" and url.startswith(("https://", "http://")):
        return url
    return view.path_of(entry)


def log_of(slot: Slot) -> Place:
    if slot.job and slot.job.name and (log := slot.entry.job_log(slot.job)).exists():
        return log
    return None


def href(place: Place, page_folder: Path) -> str | None:
    """Local links are relative, so they hold when the run and its page are moved or served together."""
    if isinstance(place, Path):
        return quote(os.fsencode(os.path.relpath(place.resolve(), page_folder.resolve())))
    return place
