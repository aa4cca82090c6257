"""TensorBoard: the scores are a run of their own, in a folder inside the training run's.

TensorBoard takes a step lower than the last for a restart and forgets the higher ones, so a late score cannot be
appended. Each delivery writes the whole curve again in order. Beside the Trainer's event file that would also make
TensorBoard stop following it, hence the folder.
"""

import gc
import sys
import time
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.base.files import atomic_file
from onsave.trackers.known import NoActiveRun, Where
from onsave.trackers.places import existing
from onsave.trackers.scores import PREFIX, Scores, extend_history

_EVENTS = "events.out.tfevents.{}.onsave"
_RECENT = 30


def find(output_dir: Path | None) -> Where:
    folders = _open_folders()
    if not folders:
        raise NoActiveRun
    local = [Path(folder).resolve() for folder in folders if "://" not in folder]
    if not local:
        raise OnsaveError(f"{folders[0]} is not a local folder.")
    inside = [folder for folder in local if output_dir and folder.is_relative_to(output_dir.resolve())]
    return {"folder": str(max(inside or local, key=lambda folder: folder.stat().st_mtime if folder.exists() else 0))}


def _open_folders() -> list[str]:
    """TensorBoard has no active run to ask for, and the Trainer names its folder after the clock: find the writers."""
    libraries = [sys.modules.get(name) for name in ("torch.utils.tensorboard", "tensorboardX")]
    kinds = tuple(library.SummaryWriter for library in libraries if library)
    kinds += tuple(derived for kind in kinds for derived in kind.__subclasses__())
    writers = [item for item in gc.get_referrers(*kinds) if type(item) in kinds]
    return [str(writer.file_writer.get_logdir()) for writer in writers if getattr(writer, "file_writer", None)]


def write(where: Where, scores: list[Scores]) -> None:
    folder = existing(where["folder"]) / PREFIX
    curve: dict[int, dict[str, float]] = {}
    latest = {(item.step, item.benchmark): item for item in extend_history(folder / "scores.json", scores)}
    for item in latest.values():
        curve.setdefault(item.step, {}).update(item.tagged())

    older = sorted(folder.glob(_EVENTS.format("*")))
    # Files are read in order of name, and the clocks of two machines may disagree.
    number = max([int(time.time()), *(int(file.name.split(".")[3]) + 1 for file in older)])
    # TensorBoard reads every file with "tfevents" in its name, so the temporary name must not have it.
    with atomic_file(folder / _EVENTS.format(number), durable=False, suffix="events") as temporary:
        _write_events(temporary, curve)
    # TensorBoard's Python loader stalls for good if the file that it is on disappears, so recent ones are only emptied.
    for file in older[-_RECENT:]:
        file.write_bytes(b"")
    for file in older[:-_RECENT]:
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
