# MOVED
# ruff: noqa
from onsave.pipeline.ownership import (
    known_run_id,
    belongs_to_another_run as is_foreign,
    conflict_message as clash_message,
)
