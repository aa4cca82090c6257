# MOVED
# ruff: noqa
from onsave.jobs.processes import PREEMPTED_FILE
