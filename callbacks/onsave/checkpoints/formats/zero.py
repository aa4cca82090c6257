"""Reads the weights in a DeepSpeed ZeRO checkpoint, without DeepSpeed or torch.

In stages 0 to 2, one file has the whole model. In stage 3, each rank has an equal, padded partition of every parameter.
The trained parameters are concatenated, in float32, in the rank's optimizer file. Frozen ones are in its model file.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onsave.base.errors import OnsaveError
from onsave.checkpoints.formats.errors import DamagedCheckpoint, parsing
from onsave.checkpoints.formats.lazy_tensor import ITEM_SIZE, LazyTensor, Span, from_spans
from onsave.checkpoints.formats.torch_save import Archive, NeedsTorch

_WHOLE_MODEL_FILE = "mp_rank_00_model_states.pt"
_RANK_FILE = "zero_pp_rank_{}_mp_rank_00_{}_states.pt"
_USE_DEEPSPEED = "Convert it with DeepSpeed's own zero_to_fp32.py or ds_to_universal.py."


def weight_files(checkpoint: Path) -> list[Path]:
    folder = _weights_folder(checkpoint)
    return list(folder.glob("*model_states.pt" if (folder / _WHOLE_MODEL_FILE).exists() else "*_states.pt"))


def read_weights(checkpoint: Path) -> dict[str, LazyTensor]:
    folder = _weights_folder(checkpoint)
    if any(folder.glob("*mp_rank_01_*")) or any(folder.glob("layer_*")):
        raise OnsaveError(f"{folder} is split by tensor, pipeline or expert parallelism. {_USE_DEEPSPEED}")
    if (folder / _WHOLE_MODEL_FILE).exists():
        with _open_archive(folder / _WHOLE_MODEL_FILE) as model:
            return {name: _unpartitioned(model, tensor) for name, tensor in model.content["module"].items()}
    return _read_stage_3(folder)


def _weights_folder(checkpoint: Path) -> Path:
    """The folder of the last save."""
    return max(checkpoint.glob("global_step*"), key=lambda path: (len(path.name), path.name), default=checkpoint)


@contextmanager
def _open_archive(path: Path) -> Iterator[Archive]:
    with parsing(path), path.open("rb", buffering=0) as file:
        try:
            yield Archive(file, Span(path, 0, path.stat().st_size))
        except NeedsTorch:
            raise OnsaveError(f"{path} stores a tensor in a form that onsave cannot read. {_USE_DEEPSPEED}") from None


def _unpartitioned(archive: Archive, tensor: Any) -> LazyTensor:
    dtype, shape, span = archive.locate(tensor)
    return from_spans(dtype, shape, [span])


def _read_stage_3(folder: Path) -> dict[str, LazyTensor]:
    with _open_archive(folder / _RANK_FILE.format(0, "model")) as model:
        state = model.content
        if any("autoep" in key and value for key, value in state.items()):
            raise OnsaveError(f"{folder} is split by expert parallelism. {_USE_DEEPSPEED}")
        weights = {name: _unpartitioned(model, state["module"][name]) for name in state["buffer_names"]}
        groups, frozen, shared = state["param_shapes"], state.get("frozen_param_shapes"), state["shared_params"]
        trained = {name: shape for group in groups for name, shape in group.items()}
    world_size = _world_size(folder)
    weights |= _trained_parameters(folder, world_size, trained)
    if frozen:
        weights |= _frozen_parameters(folder, world_size, frozen)
    return weights | {alias: weights[name] for alias, name in shared.items() if name in weights}


def _optimizer_file(folder: Path, rank: int) -> Path:
    prefix = "bf16_" if any(folder.glob("bf16_zero_*")) else ""
    return folder / (prefix + _RANK_FILE.format(rank, "optim"))


def _world_size(folder: Path) -> int:
    with _open_archive(_optimizer_file(folder, 0)) as optimizer:
        count = optimizer.content["optimizer_state_dict"]["partition_count"]
        return int(max(count) if isinstance(count, list) else count)


def _trained_parameters(folder: Path, world_size: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, LazyTensor]:
    spans: dict[str, list[Span]] = {name: [] for name in shapes}
    dtype = "F32"
    for rank in range(world_size):
        with _open_archive(path := _optimizer_file(folder, rank)) as optimizer:
            groups = [optimizer.locate(flat) for flat in optimizer.content["optimizer_state_dict"]["fp32_flat_groups"]]
            dtype, rest = groups[0][0], [span for _, _, span in groups]
            for name, shape in shapes.items():
                spans[name] += _take(rest, math.ceil(math.prod(shape) / world_size) * ITEM_SIZE[dtype])
            if any(span.length for span in rest):
                raise DamagedCheckpoint(f"{path} holds more values than the model has parameters. {_USE_DEEPSPEED}")
    return {name: from_spans(dtype, shape, spans[name]) for name, shape in shapes.items()}


def _take(spans: list[Span], length: int) -> list[Span]:
    """Remove `length` bytes from the front of the spans, and return them."""
    taken = []
    while length:
        path, start, available = spans.pop(0)
        used = min(length, available)
        taken.append(Span(path, start, used))
        if used < available:
            spans.insert(0, Span(path, start + used, available - used))
        length -= used
    return taken


def _frozen_parameters(folder: Path, world_size: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, LazyTensor]:
    spans: dict[str, list[Span]] = {name: [] for name in shapes}
    dtypes = {}
    for rank in range(world_size):
        with _open_archive(folder / _RANK_FILE.format(rank, "model")) as model:
            for name in shapes:
                dtypes[name], _, span = model.locate(model.content["frozen_param_fragments"][name])
                spans[name].append(span)
    with parsing(folder):
        return {name: from_spans(dtypes[name], shape, spans[name]) for name, shape in shapes.items()}
