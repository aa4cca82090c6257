# MOVED
# ruff: noqa
from onsave.run.disk import DiskGuard
