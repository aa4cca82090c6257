# MOVED
# ruff: noqa
from onsave.checkpoints.formats.dcp import read_index as check_shards
