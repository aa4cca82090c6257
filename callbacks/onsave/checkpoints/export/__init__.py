"""Turns a checkpoint of any layout into a folder that `from_pretrained` loads.

Weights are never gathered: each is a list of byte ranges in the checkpoint's files until it is streamed to its place.
torch is imported only for a cast or an unusual shard, and transformers only where no template describes the model.
"""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput
from onsave.base.files import link_or_copy, whole_folder
from onsave.base.logging import logger
from onsave.checkpoints.dtypes import TO_TORCH
from onsave.checkpoints.export import precision, read_dcp, read_plain, read_zero, write
from onsave.checkpoints.export.companions import CONFIG, GENERATION_CONFIG, companions_in, is_processing, read_object
from onsave.checkpoints.export.description import Description, describe, for_inference
from onsave.checkpoints.export.saved_form import in_saved_form
from onsave.checkpoints.export.weight import Weight
from onsave.checkpoints.layout import ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX, Layout, layout_of
from onsave.checkpoints.safetensors_header import read_annotations

_ONLY_IN_LOOPS = "extra_state*.pt"
_READERS = {Layout.PLAIN: read_plain, Layout.DCP: read_dcp, Layout.ZERO: read_zero}


def source_files(checkpoint: Path) -> list[str]:
    """The relative names of all that `export` reads."""
    layout = layout_of(checkpoint)
    paths = [*_READERS[layout].files(checkpoint), *_companions(checkpoint, layout).values()]
    return sorted(path.relative_to(checkpoint).as_posix() for path in paths)


def export(
    checkpoint: Path,
    dest: Path,
    *,
    base: str | Path | None = None,
    dtype: str = "auto",
    max_shard_size: int = 5 * 10**9,
    link: bool = False,
    hashes: bool = True,
) -> dict[str, str]:
    """Write `dest`, whole or not at all, and return the sha256 of the weight files that were written.

    `base` is a template folder, a model folder or a Hub id. With `link`, weight files that need no change become hard
    links, which keep the mode of their source and have no hash.
    """
    layout = layout_of(checkpoint)
    stored = _READERS[layout].read(checkpoint)
    about = describe(_companions(checkpoint, layout), base)
    if not about.config and any(checkpoint.glob(_ONLY_IN_LOOPS)):
        about.complete = True  # a CheckpointManager saves the config of any model that has one
    weights = in_saved_form(stored, about, layout)
    if not weights:
        raise BadInput(f"{checkpoint} holds no tensors.")
    weights |= _cast(weights, precision.choose(weights, dtype, about.plan, about.config))
    if (about.config or about.adapter) and not about.complete and not any(map(is_processing, about.files)):
        logger.warning(f"{dest} gets no tokenizer: neither the checkpoint nor --base has one.")

    originals = list(read_plain.shards(checkpoint)) if layout is Layout.PLAIN else []
    name, limit = (ADAPTER_WEIGHTS, math.inf) if about.adapter else (WEIGHTS, max_shard_size)  # PEFT reads one file
    with whole_folder(dest) as folder:
        _write_description(folder, about, precision.main_dtype(weights))
        if link and weights == stored and _link(originals, folder, limit):
            return {}
        annotations = {key: text for path in originals for key, text in read_annotations(path).items()}
        return _write_weights(folder, write.split(weights, name, limit), annotations, hashes)


def _companions(checkpoint: Path, layout: Layout) -> dict[str, Path]:
    home = read_plain.home(checkpoint) if layout is Layout.PLAIN else checkpoint
    return companions_in(checkpoint) | (companions_in(home) if home != checkpoint else {})


def _cast(weights: dict[str, Weight], dtypes: dict[str, str]) -> dict[str, Weight]:
    if not dtypes:
        return {}
    from onsave.checkpoints.export import with_torch

    return {name: with_torch.cast(weights[name], dtype) for name, dtype in dtypes.items()}


def _write_description(folder: Path, about: Description, main_dtype: str | None) -> None:
    for name, path in about.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    if GENERATION_CONFIG in about.files:
        _write_object(folder / GENERATION_CONFIG, for_inference(read_object(about.files[GENERATION_CONFIG])))
    if about.config:
        dtype = TO_TORCH[main_dtype] if main_dtype and not about.config.get("quantization_config") else None
        _write_object(folder / CONFIG, for_inference({"dtype": dtype, **about.config}, dtype))


def _link(originals: list[Path], folder: Path, limit: float) -> bool:
    if not originals or any(path.stat().st_size > limit for path in originals):
        return False
    for path in originals:
        link_or_copy(path.resolve(), folder / path.name)
    if originals[0].name not in (WEIGHTS, ADAPTER_WEIGHTS):
        shutil.copyfile(originals[0].with_name(WEIGHTS_INDEX), folder / WEIGHTS_INDEX)
    return True


def _write_weights(
    folder: Path, shards: dict[str, dict[str, Weight]], annotations: dict[str, str], hashes: bool
) -> dict[str, str]:
    if len(shards) > 1:
        _write_object(folder / WEIGHTS_INDEX, write.index_of(shards))
    digests = {}
    for name, shard in shards.items():
        content = write.safetensors_bytes(shard, annotations)
        if hashes:
            digests[name] = write.write_and_hash(folder / name, content)
        else:
            write.write(folder / name, content)
    return digests


def _write_object(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
