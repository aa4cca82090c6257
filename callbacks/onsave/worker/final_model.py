"""Leaves a loadable model in the output folder of a sharded run, where `save_model` writes none.

The export may be left to the follow-up job or to `onsave sync`, so that no GPU waits for it.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.base.files import files_in, remove_folder, remove_temporary_folders
from onsave.base.logging import logger
from onsave.checkpoints import layout
from onsave.checkpoints.pin import pin
from onsave.export.model import export, source_files
from onsave.ledger.heartbeat import keep_beating
from onsave.ledger.ledger import Ledger
from onsave.ledger.notes import FinalModelRequest
from onsave.settings.run import Settings

_LOADED_FIRST = (layout.WEIGHTS, layout.WEIGHTS_INDEX, layout.ADAPTER_WEIGHTS)
_STAGING, _PINS = "final-model", "final-pin"  # folders in the ledger


def request(ledger: Ledger, checkpoint: Path) -> None:
    """The request is held until the script has ended, because its `save_model` could overwrite the model."""
    ledger.progress.beat()  # to read the time by the file system's own clock
    wanted = FinalModelRequest(checkpoint=checkpoint.name, after=ledger.progress.read(), held=True)
    ledger.final_model.write(wanted)
    with suppress(OSError, OnsaveError):  # the export then reads the checkpoint, and reports what is wrong with it
        pin(checkpoint, source_files(checkpoint), _pin_of(ledger, wanted))


def can_come_later(ledger: Ledger) -> bool:
    """Not while the output folder holds another model, which the job script's next command would load in its place."""
    return not any((ledger.output_dir / name).exists() for name in _LOADED_FIRST)


def close_request(ledger: Ledger) -> None:
    """The final model is in place, or training has started again."""
    remove_folder(ledger.root / _PINS)
    ledger.final_model.remove()


def _pin_of(ledger: Ledger, wanted: FinalModelRequest) -> Path:
    """A job script may delete the checkpoints before the export has run. The name ties the pin to one request."""
    return ledger.root / _PINS / str(wanted.after)


def make_ready(ledger: Ledger) -> None:
    """Let a held or failed request go ahead."""
    if wanted := ledger.final_model.read():
        ledger.final_model.write(replace(wanted, held=False, error=None))


def export_if_ready(ledger: Ledger, settings: Settings) -> None:
    wanted = ledger.final_model.read()
    if wanted is None or wanted.state != "ready":
        return
    output_dir, staging = ledger.output_dir, ledger.root / _STAGING
    try:
        remove_temporary_folders(ledger.root, of=_STAGING)  # the worker is killed when the training job ends
        remove_folder(staging)
        if not any(_was_saved_by_script(output_dir / name, wanted.after) for name in _LOADED_FIRST):
            pinned = _pin_of(ledger, wanted)
            with keep_beating(ledger.progress.beat):
                export(
                    pinned if pinned.is_dir() else output_dir / wanted.checkpoint,
                    staging,
                    base=ledger.template,
                    dtype=settings.dtype,
                    max_shard_size=settings.max_shard_size,
                    hashes=False,
                )
            if not _is_current(ledger, wanted):
                return
            _move_in(staging, output_dir, wanted.after)
            logger.debug(f"exported {wanted.checkpoint} as the final model")
    except Exception as error:
        logger.debug("the final model could not be exported", exc_info=True)
        if _is_current(ledger, wanted):
            ledger.final_model.write(replace(wanted, error=str(error) or repr(error)))
    else:
        if _is_current(ledger, wanted):
            close_request(ledger)
    finally:
        remove_folder(staging)


def _is_current(ledger: Ledger, wanted: FinalModelRequest) -> bool:
    """Training may have started again, or even ended again, while the follow-up job was exporting."""
    now = ledger.final_model.read()
    return now is not None and (now.checkpoint, now.after) == (wanted.checkpoint, wanted.after)


def _move_in(staging: Path, output_dir: Path, training_ended: int) -> None:
    files = files_in(staging)
    for name in sorted(files, key=lambda name: name in _LOADED_FIRST):  # last, so that it loads only when complete
        if layout.is_weights_file(name) or not _was_saved_by_script(output_dir / name, training_ended):
            (output_dir / name).parent.mkdir(exist_ok=True)
            if name == layout.WEIGHTS_INDEX:  # an earlier model's single file would be loaded in place of the shards
                (output_dir / layout.WEIGHTS).unlink(missing_ok=True)
            files[name].replace(output_dir / name)


def _was_saved_by_script(path: Path, training_ended: int) -> bool:
    """What the script itself has saved since training ended, such as a merged model, is not replaced."""
    return path.exists() and path.stat().st_mtime_ns >= training_ended
