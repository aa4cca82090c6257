"""Leaves a loadable model in the output folder of a sharded run, where `save_model` writes none."""

from dataclasses import replace
from pathlib import Path

from onsave.base.files import files_in, remove_folder
from onsave.base.logging import logger
from onsave.checkpoints import layout
from onsave.checkpoints.export import export
from onsave.ledger.heartbeat import keep_beating
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import FinalModelRequest
from onsave.settings.run import Settings

_LOADED_FIRST = (layout.WEIGHTS, layout.WEIGHTS_INDEX, layout.ADAPTER_WEIGHTS)


def request(ledger: Ledger, checkpoint: Path) -> None:
    """The request is held until the script has ended, because its `save_model` could overwrite the model."""
    ledger.progress.beat()  # to read the time by the file system's own clock
    ledger.final_model.write(FinalModelRequest(checkpoint=checkpoint.name, after=ledger.progress.read(), held=True))


def make_ready(ledger: Ledger) -> None:
    """Let a held or failed request go ahead."""
    if wanted := ledger.final_model.read():
        ledger.final_model.write(replace(wanted, held=False, error=None))


def export_if_ready(ledger: Ledger, settings: Settings) -> None:
    wanted = ledger.final_model.read()
    if wanted is None or wanted.state != "ready":
        return
    output_dir, staging = ledger.output_dir, ledger.root / "final-model"
    try:
        remove_folder(staging)
        if not any(_was_saved_by_script(output_dir / name, wanted.after) for name in _LOADED_FIRST):
            with keep_beating(ledger.progress.beat):
                export(
                    output_dir / wanted.checkpoint,
                    staging,
                    base=ledger.template,
                    dtype=settings.dtype,
                    max_shard_size=settings.max_shard_size,
                    hashes=False,
                )
            _move_in(staging, output_dir, wanted.after)
            logger.debug(f"exported {wanted.checkpoint} as the final model")
    except Exception as error:
        logger.debug("the final model could not be exported", exc_info=True)
        ledger.final_model.write(replace(wanted, error=str(error) or repr(error)))
    else:
        ledger.final_model.remove()
    finally:
        remove_folder(staging)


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
