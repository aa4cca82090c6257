"""`onsave export`: any checkpoint, or the average of several, to a folder that `from_pretrained` loads."""

import gc
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onsave.base.errors import BadInput
from onsave.base.files import expanded
from onsave.base.logging import logger
from onsave.ledger.ledger import Ledger

if TYPE_CHECKING:
    from onsave.export.combine import InputModel

_HUB_REVISION = re.compile(r"\w[\w.-]*/\w[\w.-]*@.+")
_STEP_FOLDER = re.compile(r"(checkpoint-|.*-step-)[0-9]+")
_GIVE_DEST = "The last argument is the folder to write: add a new name after the checkpoints."


def export(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="CHECKPOINT... DEST",
            help="Each CHECKPOINT is the folder of a checkpoint, a revision or weight shards, or REPO@REVISION. "
            "Several give their average. DEST is the folder to write, and must be new or empty.",
        ),
    ],
    base: Annotated[
        str | None,
        typer.Option(
            help="A model folder or Hub id with the config and tokenizer that the shards lack. "
            "With --merge-adapter, also the model to merge into."
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16, float16, or auto: as the model was loaded.")] = "auto",
    merge_adapter: Annotated[
        bool, typer.Option("--merge-adapter", help="Merge an adapter into its base model, and write the full model.")
    ] = False,
) -> None:
    """Turn a plain, FSDP or DeepSpeed checkpoint into a folder that from_pretrained loads, or average several."""
    from onsave.export import model as exporter
    from onsave.export.destination import new_folder

    *checkpoints, dest = paths
    if not checkpoints:
        raise BadInput(f"DEST is missing. {_GIVE_DEST}")
    dtype, target = _dtype(dtype), expanded(dest).resolve()
    local = {name: _local_folder(name) for name in checkpoints}
    _check_dest(dest, target, local)
    folders = {name: folder or _download(name) for name, folder in local.items()}
    with new_folder(target) as staging:
        if len(checkpoints) == 1 and not merge_adapter:
            (folder,) = folders.values()
            with _no_garbage_collection():
                exporter.export(folder, staging, base=base or _template_near(folder), dtype=dtype, hashes=False)
        else:
            from onsave.export.combine import combine

            sources = [_source(name, folders[name], is_on_hub=not local[name]) for name in checkpoints]
            combine(sources, staging, base=base, dtype=dtype, merge_adapters=merge_adapter)
    what = f"the average of {len(checkpoints)} checkpoints" if len(checkpoints) > 1 else local[checkpoints[0]]
    logger.info(f"exported {what or checkpoints[0]} to {target}")


def _local_folder(name: str) -> Path | None:
    """None for a revision on the Hub."""
    if (path := expanded(name).resolve()).is_dir():
        return path
    if _is_hub_revision(name):
        return None
    raise BadInput(
        f"{path} is not a folder. Give a checkpoint folder, such as runs/sft/checkpoint-500, or a revision on the Hub, "
        "such as acme/my-model@main-step-000000500."
    )


def _is_hub_revision(name: str) -> bool:
    return bool(_HUB_REVISION.fullmatch(name)) and not Path(name.partition("@")[0]).exists()


def _download(name: str) -> Path:
    from onsave.export.model_files import download

    return download(name, name, weights=True)


def _check_dest(given: str, dest: Path, sources: Mapping[str, Path | None]) -> None:
    """If DEST is forgotten, the last checkpoint takes its place. That may be on the Hub, or be deleted already."""
    from onsave.checkpoints.layout import WEIGHTS, WEIGHTS_INDEX

    if dest in sources.values():
        raise BadInput(f"{dest} is one of the checkpoints, and is not overwritten. {_GIVE_DEST}")
    is_step = _STEP_FOLDER.fullmatch(dest.name)
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        is_model = is_step or (dest / WEIGHTS).exists() or (dest / WEIGHTS_INDEX).exists()
        raise BadInput(f"{dest} exists and is not an empty folder. {_GIVE_DEST if is_model else 'Give a new name.'}")
    steps_are_in = {folder.parent for folder in sources.values() if folder and _STEP_FOLDER.fullmatch(folder.name)}
    is_on_hub = None in sources.values() and _is_hub_revision(given)
    if is_on_hub or (is_step and dest.parent in steps_are_in):
        raise BadInput(f"{given} looks like one more checkpoint. {_GIVE_DEST}")


def _source(name: str, folder: Path, is_on_hub: bool) -> "InputModel":
    from onsave.checkpoints.layout import step_of
    from onsave.checkpoints.stamp import read_stamp
    from onsave.export.combine import InputModel
    from onsave.stores.manifest import read_manifest

    saved = read_manifest(folder) or read_stamp(folder)
    identity = {key: getattr(saved, key, None) for key in ("run_id", "save_id")}
    identity |= {"step": saved.step if saved else step_of(folder), "commit": folder.name if is_on_hub else None}
    return InputModel(
        name, folder, _template_near(folder), {key: value for key, value in identity.items() if value is not None}
    )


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
