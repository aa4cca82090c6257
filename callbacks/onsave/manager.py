# MOVED
# ruff: noqa
from onsave.run.manager import CheckpointManager
