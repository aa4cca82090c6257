"""What a checkpoint folder is called, and where in it the weights are."""

import re
from enum import Enum
from pathlib import Path

from onsave.base.errors import BadInput

TRAINER_STATE = "trainer_state.json"  # the Trainer writes it last
JIT_MARK = "checkpoint-is-incomplete.txt"  # there while `enable_jit_checkpoint` saves
DCP_WEIGHTS = "pytorch_model_fsdp_0"
DCP_OPTIMIZER = "optimizer_0"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_PREFIX = "base_model.model."  # of names on disk, also for adapters that transformers added itself
# What FSDP1, activation checkpointing and torch.compile put into the names of tensors.
WRAPPER_NAMES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")

_NAME = re.compile(r"checkpoint-([0-9]+)")
_SAFETENSORS = re.compile(r"(\w[\w.-]*/)?(adapter_)?model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?")


class Layout(Enum):
    PLAIN = "plain"  # safetensors, as `save_pretrained` writes them
    DCP = "dcp"  # torch.distributed.checkpoint shards
    ZERO = "zero"  # DeepSpeed partitions


def folder_of(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def step_of(folder: Path) -> int | None:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def folders_in(output_dir: Path) -> dict[int, Path]:
    """Every checkpoint folder, whole or not, in order of step."""
    found = {step: path for path in output_dir.glob("checkpoint-*") if (step := step_of(path)) is not None}
    return {step: found[step] for step in sorted(found) if found[step].is_dir()}


def plain_name(name: str) -> str:
    """A tensor's name without what FSDP, activation checkpointing and `torch.compile` add to it."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def is_weights_file(name: str) -> bool:
    """Whether a relative name is one that `save_pretrained` gives to weights, or to their index."""
    return bool(_SAFETENSORS.fullmatch(name))


def layout_of(folder: Path) -> Layout:
    if any(is_weights_file(path.name) for path in folder.glob("*.safetensors*")):
        return Layout.PLAIN
    if (folder / DCP_WEIGHTS).is_dir() or (folder / ".metadata").exists() or any(folder.glob("*.distcp")):
        return Layout.DCP
    if any(folder.glob(f"*/{ADAPTER_WEIGHTS}")):  # an adapter with a name of its own
        return Layout.PLAIN
    if any(folder.glob("global_step*")) or any(folder.glob("*_model_states.pt")):
        return Layout.ZERO
    raise BadInput(f"{folder} holds no weights: no safetensors, FSDP shards or DeepSpeed partitions.")
