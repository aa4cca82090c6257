# MOVED
# ruff: noqa
from onsave.checkpoints.state.saving import add_sharded, add_gathered, add_plain_weights, add_plain_optimizer
