"""Whether a checkpoint folder is whole, and whether training can go on from it.

Sizes and headers are compared, and no tensor is read: a check takes milliseconds at any model size.
"""

import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.base.files import files_in
from onsave.checkpoints.dcp_metadata import check_shards
from onsave.checkpoints.layout import DCP_OPTIMIZER, DCP_WEIGHTS, JIT_MARK, TRAINER_STATE, is_weights_file
from onsave.checkpoints.safetensors_header import read_header
from onsave.checkpoints.stamp import STAMP, Stamp, read_stamp
from onsave.checkpoints.state import names

_NEVER_READ = (names.ARGUMENTS, JIT_MARK)  # the first holds the Hub token, so downloads lack it
_TORCH_FILES = ("optimizer", "scheduler", "scaler", "rng_state", "extra_state", "pytorch_model", "global_step")


def damage(folder: Path) -> str | None:
    """Why the folder is not a whole checkpoint, or None. One that holds only weights is whole."""
    try:
        stamp = read_stamp(folder)
        return next(_differences(folder, stamp) if stamp else _flaws(folder), None)
    except (OnsaveError, OSError) as error:
        return str(error)


def unresumable(folder: Path, needs: Sequence[str] = ()) -> str | None:
    """Why training cannot go on from the folder, or None. `needs` are files that only some runs have."""
    return damage(folder) or next(_missing_state(folder, needs), None)


def world_size_of(folder: Path) -> int:
    """How many ranks saved. Without a stamp, as many as have left a file."""
    stamp = read_stamp(folder)
    if stamp and stamp.world_size:
        return stamp.world_size
    writers = [rank for name in files_in(folder) if (rank := names.writer_of(name)) is not None]
    several = any(folder.glob("rng_state_*.pth"))
    return max(max(writers, default=0) + 1, 2 if several else 1)


def _differences(folder: Path, stamp: Stamp) -> Iterator[str]:
    # A marker that the stamp lists was left by an earlier attempt at this step.
    if (folder / JIT_MARK).exists() and JIT_MARK not in stamp.files:
        yield f"{JIT_MARK} says that the save did not finish"
    for name, size in stamp.files.items():
        if name in _NEVER_READ:
            continue
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif (found := (folder / name).stat().st_size) != size:
            yield f"{name} has {found:,} bytes, and was saved with {size:,}"


def _flaws(folder: Path) -> Iterator[str]:
    files = files_in(folder)
    if JIT_MARK in files:
        yield f"{JIT_MARK} says that the save did not finish"
    if TRAINER_STATE not in files:
        yield f"{TRAINER_STATE} is missing, so the save did not finish"
    for name, path in files.items():
        yield from _flaws_of_file(name, path)
    for shards in (folder / DCP_WEIGHTS, folder / DCP_OPTIMIZER):
        if shards.is_dir():
            check_shards(shards)
    yield from _missing_partitions(folder)
    if not any(map(_holds_weights, files)):
        yield "the weights (model.safetensors) are missing"


def _flaws_of_file(name: str, path: Path) -> Iterator[str]:
    if name.endswith(".safetensors"):
        read_header(path)
    elif name.startswith(_TORCH_FILES) and name.endswith((".pt", ".pth", ".bin")):
        if not zipfile.is_zipfile(path):  # the archive's directory is at its end
            yield f"{name} is cut short"
    elif name.endswith(".json") and not name.endswith(STAMP):
        yield from _flaws_of_json(name, path)


def _flaws_of_json(name: str, path: Path) -> Iterator[str]:
    try:
        content = json.loads(path.read_bytes())
        shards = set(content["weight_map"].values()) if name.endswith(".index.json") else set()
        missing = sorted(shard for shard in shards if not (path.parent / shard).is_file())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        yield f"{name} is cut short or damaged"
    else:
        yield from (f"{shard} is missing" for shard in missing)


def _holds_weights(name: str) -> bool:
    if is_weights_file(name):
        return "-of-" not in name  # shards count through their index
    return name.startswith(f"{DCP_WEIGHTS}/") or name.endswith("_model_states.pt")


def _missing_partitions(folder: Path) -> Iterator[str]:
    """DeepSpeed keeps no list of its files, but every rank writes the same kinds."""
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
    world = world_size_of(folder)
    needed = [*needs, *(names.rng(rank, world) for rank in range(world))]
    if any(folder.glob("extra_state*.pt")):  # a raw loop, which need have no optimizer or scheduler
        needed += [names.extra(rank, world) for rank in range(world)]
    elif any(folder.glob("global_step*")):
        needed.append("latest")
        if any(folder.glob("zero_to_fp32.py")) and not any(folder.glob("global_step*/*_optim_states.pt")):
            yield "DeepSpeed's *_optim_states.pt files are missing"
    else:
        needed += [_optimizer_of(folder), names.SCHEDULER]
    yield from (f"{name} is missing" for name in needed if not (folder / name).exists())


def _optimizer_of(folder: Path) -> str:
    if (folder / DCP_WEIGHTS).is_dir():
        return DCP_OPTIMIZER
    gathered = (folder / names.GATHERED_WEIGHTS).exists() or (folder / names.GATHERED_OPTIMIZER).exists()
    return names.GATHERED_OPTIMIZER if gathered else names.OPTIMIZER
