# MOVED
# ruff: noqa
from onsave.checkpoints.state.restoring import check_zero_partitions as check_partitions
