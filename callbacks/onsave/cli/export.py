"""`onsave export`: any checkpoint to a folder that `from_pretrained` loads."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from onsave.base.errors import BadInput
from onsave.base.files import expanded
from onsave.base.logging import logger
from onsave.ledger.ledger import Ledger


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint folder, or a folder of weight shards.")],
    dest: Annotated[Path, typer.Argument(help="The folder to write. It must be new or empty.")],
    base: Annotated[
        str | None, typer.Option(help="A model folder or Hub id with the config and tokenizer that the shards lack.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16, float16, or auto: as the model was loaded.")] = "auto",
) -> None:
    """Turn a plain, FSDP or DeepSpeed checkpoint into a folder that from_pretrained loads."""
    from onsave.checkpoints import export as exporter

    checkpoint, dest = expanded(checkpoint).resolve(), expanded(dest).resolve()
    if not checkpoint.is_dir():
        raise BadInput(f"{checkpoint} is not a folder. Give a checkpoint folder, such as runs/sft/checkpoint-500.")
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        raise BadInput(f"{dest} exists and is not an empty folder. Give a new name.")
    with _no_garbage_collection():
        exporter.export(checkpoint, dest, base=base or _template_near(checkpoint), dtype=_dtype(dtype), hashes=False)
    logger.info(f"exported {checkpoint} to {dest}")


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Garbage collection over the objects that torch and transformers import costs seconds, now and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _template_near(checkpoint: Path) -> Path | None:
    """The run's saved config and tokenizer, if this is a run's checkpoint or a folder of shards inside one."""
    from onsave.checkpoints.layout import ADAPTER_WEIGHTS, step_of

    if step_of(checkpoint) is None and (checkpoint / ADAPTER_WEIGHTS).exists():
        return None  # one of several adapters, and the template describes only the one that was trained
    folder = next((path for path in (checkpoint, checkpoint.parent) if step_of(path) is not None), None)
    return template if folder and (template := Ledger(folder.parent).template).is_dir() else None


def _dtype(given: str) -> str:
    if given == "auto":  # the usual case does not import pydantic, which is slow
        return given
    from pydantic import TypeAdapter, ValidationError

    from onsave.settings.run import Dtype

    try:
        return str(TypeAdapter(Dtype).validate_python(given))
    except ValidationError as error:
        raise BadInput(str(error.errors()[0]["ctx"]["error"])) from None
