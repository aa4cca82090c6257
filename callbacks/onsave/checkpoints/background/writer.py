# MOVED
# ruff: noqa
from onsave.checkpoints.state.async_writer import unsupported_error as unsupported, AsyncWriter as Writer
