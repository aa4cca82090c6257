# MOVED
# ruff: noqa
from onsave.launching.job import launch_problems
