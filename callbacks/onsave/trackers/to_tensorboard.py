"""TensorBoard: writes the scores as a separate run, in a subfolder of the training run.

When a step is lower than the one before, TensorBoard assumes a restart and drops the higher steps. So a late score
cannot be appended, and each delivery writes the whole curve to a new event file. The separate folder is needed because
a newer file in the Trainer's folder would make TensorBoard stop reading the Trainer's file.
"""

import gc
import sys
import time
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.base.files import atomic_file
from onsave.trackers.tracker import PREFIX, NoActiveRun, RunAddress, Scores, extend_history, require_path

_EVENT_FILE = "events.out.tfevents.{}.onsave"
_EMPTY_FILES_KEPT = 30


def find(output_dir: Path | None) -> RunAddress:
    folders = _open_folders()
    if not folders:
        raise NoActiveRun
    local = [Path(folder).resolve() for folder in folders if "://" not in folder]
    if not local:
        raise OnsaveError(f"{folders[0]} is not a local folder.")
    inside = [folder for folder in local if output_dir and folder.is_relative_to(output_dir.resolve())]
    return {"folder": str(max(inside or local, key=lambda folder: folder.stat().st_mtime if folder.exists() else 0))}


def _open_folders() -> list[str]:
    """The folders of all open SummaryWriters. TensorBoard has no API for this, and their names have a timestamp."""
    libraries = [sys.modules.get(name) for name in ("torch.utils.tensorboard", "tensorboardX")]
    classes = tuple(library.SummaryWriter for library in libraries if library)
    classes += tuple(subclass for base in classes for subclass in base.__subclasses__())
    writers = [item for item in gc.get_referrers(*classes) if type(item) in classes]
    return [str(writer.file_writer.get_logdir()) for writer in writers if getattr(writer, "file_writer", None)]


def write(address: RunAddress, scores: list[Scores]) -> None:
    folder = require_path(address["folder"]) / PREFIX
    curve: dict[int, dict[str, float]] = {}
    latest = {(item.step, item.benchmark): item for item in extend_history(folder / "scores.json", scores)}
    for item in latest.values():
        curve.setdefault(item.step, {}).update(item.by_full_name())

    older = sorted(folder.glob(_EVENT_FILE.format("*")))
    # Files are read in order of name, and the clocks of two machines may disagree.
    number = max([int(time.time()), *(int(file.name.split(".")[3]) + 1 for file in older)])
    # TensorBoard reads every file with "tfevents" in its name, so the temporary name must not have it.
    with atomic_file(folder / _EVENT_FILE.format(number), durable=False, suffix="events") as temporary:
        _write_events(temporary, curve)
    # TensorBoard's Python loader hangs if the file that it is reading is deleted, so recent files are only emptied.
    for file in older[-_EMPTY_FILES_KEPT:]:
        file.write_bytes(b"")
    for file in older[:-_EMPTY_FILES_KEPT]:
        file.unlink(missing_ok=True)


def _write_events(path: Path, curve: dict[int, dict[str, float]]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    # START makes a TensorBoard that is already running drop what it read from the older file.
    events = [Event(file_version="brain.Event:2"), Event(session_log={"status": SessionLog.START})]
    for step, values in sorted(curve.items()):
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        events.append(Event(step=step, summary=summary))
    with path.open("wb") as file:
        records = RecordWriter(file)
        for event in events:
            event.wall_time = time.time()
            records.write(event.SerializeToString())
