"""Checks whether a checkpoint folder is complete, and whether training can resume from it.

Only file sizes and headers are checked. No tensor is read, so a check takes milliseconds at any model size.
"""

import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.base.files import files_in
from onsave.checkpoints import layout
from onsave.checkpoints.formats.dcp_index import read_index
from onsave.checkpoints.formats.safetensors import read_header
from onsave.checkpoints.layout import DCP_OPTIMIZER, DCP_WEIGHTS, INCOMPLETE_MARKER, TRAINER_STATE, is_weights_file
from onsave.checkpoints.stamp import STAMP, Stamp, read_stamp

_OPTIONAL_FILES = (layout.ARGUMENTS, INCOMPLETE_MARKER)  # the arguments can hold a token: never uploaded
_TORCH_FILE_PREFIXES = (
    "optimizer",
    "scheduler",
    "scaler",
    "rng_state",
    "extra_state",
    "onsave_state",
    "pytorch_model",
    "adapter_model",
    "global_step",
)


def find_damage(folder: Path) -> str | None:
    """Why the folder is not a complete checkpoint, or None. A checkpoint without training state can be complete."""
    try:
        stamp = read_stamp(folder)
        return next(_problems_with_stamp(folder, stamp) if stamp else _problems_without_stamp(folder), None)
    except (OnsaveError, OSError) as error:
        return str(error)


def why_unresumable(folder: Path, needs: Sequence[str] = ()) -> str | None:
    """Why training cannot resume from the folder, or None. `needs` names further files that this run requires."""
    return find_damage(folder) or next(_missing_state(folder, needs), None)


def world_size_of(folder: Path) -> int:
    """How many ranks saved the checkpoint. Without a stamp, this is inferred from the per-rank files."""
    stamp = read_stamp(folder)
    if stamp and stamp.world_size:
        return stamp.world_size
    writers = [rank for name in files_in(folder) if (rank := layout.rank_of_file(name)) is not None]
    several = any(folder.glob("rng_state_*.pth"))
    return max(max(writers, default=0) + 1, 2 if several else 1)


def _problems_with_stamp(folder: Path, stamp: Stamp) -> Iterator[str]:
    # If the stamp lists the marker, an earlier attempt to save this step left it, and this save did finish.
    if (folder / INCOMPLETE_MARKER).exists() and INCOMPLETE_MARKER not in stamp.files:
        yield f"{INCOMPLETE_MARKER} says that the save did not finish"
    for name, size in stamp.files.items():
        if name in _OPTIONAL_FILES:
            continue
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif (found := (folder / name).stat().st_size) != size:
            yield f"{name} has {found:,} bytes, and was saved with {size:,}"


def _problems_without_stamp(folder: Path) -> Iterator[str]:
    files = files_in(folder)
    if INCOMPLETE_MARKER in files:
        yield f"{INCOMPLETE_MARKER} says that the save did not finish"
    if TRAINER_STATE not in files:
        yield f"{TRAINER_STATE} is missing, so the save did not finish"
    for name, path in files.items():
        yield from _file_problems(name, path)
    for shards in (folder / DCP_WEIGHTS, folder / DCP_OPTIMIZER):
        if shards.is_dir():
            read_index(shards)
    yield from _missing_partitions(folder)
    if not any(map(_holds_weights, files)):
        yield "the weights (model.safetensors) are missing"


def _file_problems(name: str, path: Path) -> Iterator[str]:
    if name.endswith(".safetensors"):
        read_header(path)
    elif name.startswith(_TORCH_FILE_PREFIXES) and name.endswith((".pt", ".pth", ".bin")):
        if not zipfile.is_zipfile(path):  # a zip file's index is at its end, so this detects truncation
            yield f"{name} is cut short"
    elif name.endswith(".json") and not name.endswith(STAMP):
        yield from _json_problems(name, path)


def _json_problems(name: str, path: Path) -> Iterator[str]:
    try:
        content = json.loads(path.read_bytes())
        shards = set(content["weight_map"].values()) if name.endswith(".index.json") else set()
        missing = sorted(shard for shard in shards if not (path.parent / shard).is_file())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        yield f"{name} is cut short or damaged"
    else:
        yield from (f"{shard} is missing" for shard in missing)


def _holds_weights(name: str) -> bool:
    if is_weights_file(name) or layout.is_pickled_weights_file(name):
        return "-of-" not in name  # of sharded weights only the index counts: its shards are checked with it
    return name.startswith(f"{DCP_WEIGHTS}/") or name.endswith("_model_states.pt")


def _missing_partitions(folder: Path) -> Iterator[str]:
    """DeepSpeed keeps no list of its files, but every rank writes the same kinds of file, so they can be counted."""
    for partitions in folder.glob("global_step*"):
        if not any(partitions.glob("*_model_states.pt")):
            yield f"{partitions.name}/mp_rank_00_model_states.pt is missing"
        for kind in ("model", "optim"):
            found = len(list(partitions.glob(f"*zero_pp_rank_*_{kind}_states.pt")))
            if 0 < found < world_size_of(folder):
                yield f"{partitions.name} lacks a rank's *_{kind}_states.pt"


def _missing_state(folder: Path, needs: Sequence[str]) -> Iterator[str]:
    if not any(folder.glob("rng_state*.pth")) and not any(folder.glob("optimizer*")):
        yield "it holds weights but no training state (save_only_model)"
    if not read_stamp(folder) and all(map(layout.is_pickled_weights_file, filter(_holds_weights, files_in(folder)))):
        yield "the weights (model.safetensors) are missing, and onsave does not resume from .bin files"
    world = world_size_of(folder)
    needed = [*needs, *(layout.rng_file(rank, world) for rank in range(world))]
    # In a stamped folder, rank files without the common one are left from an earlier save of this step.
    if (folder / layout.SUPPLEMENT).exists() or (any(folder.glob("onsave_state*.pt")) and not read_stamp(folder)):
        needed += [layout.SUPPLEMENT, *(layout.supplement_file(rank, world) for rank in range(world))]
    if any(folder.glob("extra_state*.pt")):  # a raw loop, where the optimizer and the scheduler are optional
        needed += [layout.extra_file(rank, world) for rank in range(world)]
    elif any(folder.glob("global_step*")):
        needed.append("latest")
        if any(folder.glob("zero_to_fp32.py")) and not any(folder.glob("global_step*/*_optim_states.pt")):
            yield "DeepSpeed's *_optim_states.pt files are missing"
    else:
        needed += [_optimizer_file(folder), layout.SCHEDULER]
    yield from (f"{name} is missing" for name in needed if not (folder / name).exists())


def _optimizer_file(folder: Path) -> str:
    if (folder / DCP_WEIGHTS).is_dir():
        return DCP_OPTIMIZER
    gathered = (folder / layout.GATHERED_WEIGHTS).exists() or (folder / layout.GATHERED_OPTIMIZER).exists()
    return layout.GATHERED_OPTIMIZER if gathered else layout.OPTIMIZER
