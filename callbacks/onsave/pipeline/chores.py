# MOVED
# ruff: noqa
from onsave.pipeline.maintenance import MaintenanceLane as Chores
