"""Leaves a loadable model in the output folder of a sharded run, where `save_model` writes none."""

from pathlib import Path

from onsave.base.files import files_in, remove_folder
from onsave.checkpoints import layout
from onsave.checkpoints.export import export
from onsave.ledger.ledger import Ledger
from onsave.ledger.pulse import beating
from onsave.pipeline.backlog import FINAL_MODEL_NOTE
from onsave.settings.run import Settings

_LOADED_FIRST = (layout.WEIGHTS, layout.WEIGHTS_INDEX, layout.ADAPTER_WEIGHTS)


def request(ledger: Ledger, checkpoint: Path) -> None:
    """It is held until the script has ended, whose `save_model` could overwrite the model with an empty one."""
    ledger.changes.beat()  # for the time by the file system's own clock
    ledger.write_note(FINAL_MODEL_NOTE, {"checkpoint": checkpoint.name, "after": ledger.changes.read(), "held": True})


def release(ledger: Ledger) -> None:
    """Let a request go ahead that was held, or that failed."""
    if note := ledger.read_note(FINAL_MODEL_NOTE):
        ledger.write_note(FINAL_MODEL_NOTE, {"checkpoint": note["checkpoint"], "after": note["after"]})


def place(ledger: Ledger, settings: Settings) -> None:
    note = ledger.read_note(FINAL_MODEL_NOTE)
    if not note or "held" in note or "error" in note:
        return
    output_dir, scratch = ledger.output_dir, ledger.root / "final-model"
    try:
        remove_folder(scratch)
        if not any(_is_the_scripts(output_dir / name, note["after"]) for name in _LOADED_FIRST):
            with beating(ledger.progress.beat):
                export(
                    output_dir / note["checkpoint"],
                    scratch,
                    base=ledger.template,
                    dtype=settings.dtype,
                    max_shard_size=settings.max_shard_size,
                    hashes=False,
                )
            _move_in(scratch, output_dir, note["after"])
    except Exception as error:
        ledger.write_note(FINAL_MODEL_NOTE, note | {"error": str(error)})
    else:
        ledger.write_note(FINAL_MODEL_NOTE, None)
    finally:
        remove_folder(scratch)


def _move_in(scratch: Path, output_dir: Path, training_ended: int) -> None:
    files = files_in(scratch)
    for name in sorted(files, key=lambda name: name in _LOADED_FIRST):  # so it loads only once it is whole
        if layout.is_weights_file(name) or not _is_the_scripts(output_dir / name, training_ended):
            (output_dir / name).parent.mkdir(exist_ok=True)
            if name == layout.WEIGHTS_INDEX:  # an earlier model's single file would be loaded in place of the shards
                (output_dir / layout.WEIGHTS).unlink(missing_ok=True)
            files[name].replace(output_dir / name)


def _is_the_scripts(path: Path, training_ended: int) -> bool:
    """What the script itself has saved since training ended, such as a merged model, is left alone."""
    return path.exists() and path.stat().st_mtime_ns >= training_ended
