"""Weights in DeepSpeed's files, read without DeepSpeed.

Below stage 3 one file has the whole model. At stage 3 each rank holds an equal, padded slice of every parameter: the
trained ones in float32, end to end, in its optimizer file, and the frozen ones in its model file.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onsave.base.errors import OnsaveError
from onsave.checkpoints.damage import DamagedCheckpoint, parsing
from onsave.checkpoints.dtypes import ITEM_SIZE
from onsave.checkpoints.export.torch_archive import Archive, Unusual, whole_file
from onsave.checkpoints.export.weight import Span, Weight, on_disk

_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_SLICE = "zero_pp_rank_{}_mp_rank_00_{}_states.pt"
_USE_DEEPSPEED = "Convert it with DeepSpeed's own zero_to_fp32.py or ds_to_universal.py."


def files(checkpoint: Path) -> list[Path]:
    folder = _home(checkpoint)
    return list(folder.glob("*model_states.pt" if (folder / _WHOLE_MODEL).exists() else "*_states.pt"))


def read(checkpoint: Path) -> dict[str, Weight]:
    folder = _home(checkpoint)
    if any(folder.glob("*mp_rank_01_*")) or any(folder.glob("layer_*")):
        raise OnsaveError(f"{folder} is split by tensor, pipeline or expert parallelism. {_USE_DEEPSPEED}")
    if (folder / _WHOLE_MODEL).exists():
        with _opened(folder / _WHOLE_MODEL) as model:
            return {name: _whole(model, tensor) for name, tensor in model.content["module"].items()}
    return _read_stage_3(folder)


def _home(checkpoint: Path) -> Path:
    """The folder of the last save."""
    return max(checkpoint.glob("global_step*"), key=lambda path: (len(path.name), path.name), default=checkpoint)


@contextmanager
def _opened(path: Path) -> Iterator[Archive]:
    with parsing(path), path.open("rb", buffering=0) as file:
        try:
            yield Archive(file, whole_file(path))
        except Unusual:
            raise OnsaveError(f"{path} stores a tensor in a form that onsave cannot read. {_USE_DEEPSPEED}") from None


def _whole(archive: Archive, tensor: Any) -> Weight:
    dtype, shape, span = archive.locate(tensor)
    return on_disk(dtype, shape, [span])


def _read_stage_3(folder: Path) -> dict[str, Weight]:
    with _opened(folder / _SLICE.format(0, "model")) as model:
        state = model.content
        if any("autoep" in key and value for key, value in state.items()):
            raise OnsaveError(f"{folder} is split by expert parallelism. {_USE_DEEPSPEED}")
        weights = {name: _whole(model, state["module"][name]) for name in state["buffer_names"]}
        groups, frozen, shared = state["param_shapes"], state.get("frozen_param_shapes"), state["shared_params"]
        trained = {name: shape for group in groups for name, shape in group.items()}
    world = _world_size(folder)
    weights |= _trained(folder, world, trained)
    if frozen:
        weights |= _frozen(folder, world, frozen)
    return weights | {alias: weights[name] for alias, name in shared.items() if name in weights}


def _optimizer_file(folder: Path, rank: int) -> Path:
    prefix = "bf16_" if any(folder.glob("bf16_zero_*")) else ""
    return folder / (prefix + _SLICE.format(rank, "optim"))


def _world_size(folder: Path) -> int:
    with _opened(_optimizer_file(folder, 0)) as optimizer:
        count = optimizer.content["optimizer_state_dict"]["partition_count"]
        return int(max(count) if isinstance(count, list) else count)


def _trained(folder: Path, world: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, Weight]:
    spans: dict[str, list[Span]] = {name: [] for name in shapes}
    dtype = "F32"
    for rank in range(world):
        with _opened(path := _optimizer_file(folder, rank)) as optimizer:
            groups = [optimizer.locate(flat) for flat in optimizer.content["optimizer_state_dict"]["fp32_flat_groups"]]
            dtype, rest = groups[0][0], [span for _, _, span in groups]
            for name, shape in shapes.items():
                spans[name] += _take(rest, math.ceil(math.prod(shape) / world) * ITEM_SIZE[dtype])
            if any(span.length for span in rest):
                raise DamagedCheckpoint(f"{path} holds more values than the model has parameters. {_USE_DEEPSPEED}")
    return {name: on_disk(dtype, shape, spans[name]) for name, shape in shapes.items()}


def _take(spans: list[Span], length: int) -> list[Span]:
    """Remove so many bytes from the front of the spans, and return them."""
    taken = []
    while length:
        path, start, available = spans.pop(0)
        used = min(length, available)
        taken.append(Span(path, start, used))
        if used < available:
            spans.insert(0, Span(path, start + used, available - used))
        length -= used
    return taken


def _frozen(folder: Path, world: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, Weight]:
    spans: dict[str, list[Span]] = {name: [] for name in shapes}
    dtypes = {}
    for rank in range(world):
        with _opened(folder / _SLICE.format(rank, "model")) as model:
            for name in shapes:
                dtypes[name], _, span = model.locate(model.content["frozen_param_fragments"][name])
                spans[name].append(span)
    with parsing(folder):
        return {name: on_disk(dtypes[name], shape, spans[name]) for name, shape in shapes.items()}
