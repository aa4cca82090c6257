# MOVED
# ruff: noqa
from onsave.checkpoints.state.restoring import restore_optimizer
