# MOVED
# ruff: noqa
from onsave.checkpoints.listing import (
    Checkpoint,
    Resumed,
    read_checkpoint as describe,
    complete_checkpoints as whole_in,
    abandoned_saves,
    newest_first,
    first_resumable_step,
    checkpoint_containing as containing,
    newest_resumable,
    require_resumable as resumable,
)
