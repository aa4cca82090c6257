# MOVED
# ruff: noqa
from onsave.checkpoints.layout import (
    OPTIMIZER,
    SCHEDULER,
    SCALER,
    ARGUMENTS,
    GATHERED_WEIGHTS,
    GATHERED_OPTIMIZER,
    LATEST_STEP as LATEST,
    rng_file as rng,
    extra_file as extra,
    rank_of_file as writer_of,
)
