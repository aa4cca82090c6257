# MOVED
# ruff: noqa
from onsave.checkpoints.state.saving import ProcessorFiles
