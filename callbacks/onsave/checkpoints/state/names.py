"""What the files of training state are called. All but `extra` and `LATEST` are the Trainer's names."""

import re

OPTIMIZER = "optimizer.pt"
SCHEDULER = "scheduler.pt"
SCALER = "scaler.pt"
ARGUMENTS = "training_args.bin"
GATHERED_WEIGHTS = "pytorch_model_fsdp.bin"  # these two under FSDP's FULL_STATE_DICT
GATHERED_OPTIMIZER = "optimizer.bin"
LATEST = "latest_checkpointed_iteration.txt"  # beside the checkpoints

_OF_A_RANK = re.compile(r"(?:(?:rng|extra)_state_|.*/__|.*/\w*zero_pp_rank_)([0-9]+)[._].*")


def rng(rank: int, world_size: int) -> str:
    return f"rng_state_{rank}.pth" if world_size > 1 else "rng_state.pth"


def extra(rank: int, world_size: int) -> str:
    return f"extra_state_{rank}.pt" if world_size > 1 else "extra_state.pt"


def writer_of(name: str) -> int | None:
    """The rank that wrote a file, if each rank writes one like it."""
    match = _OF_A_RANK.fullmatch(name)
    return int(match[1]) if match else None
