# MOVED
# ruff: noqa
from onsave.trainer.internals import (
    SAVE,
    AFTER_STEP,
    FINALIZE,
    calling_trainer,
    require,
    run_dir,
    processor_of,
    save_checkpoint,
    save_weights,
    saves_fsdp_shards,
    saves_only_shards,
    _trial,
)
