# MOVED
# ruff: noqa
from onsave.pipeline.dispatch import Task, hardware_of, hardware_or_default as supposed_hardware
