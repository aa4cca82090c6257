# MOVED
# ruff: noqa
from onsave.checkpoints.formats.safetensors import read_header
