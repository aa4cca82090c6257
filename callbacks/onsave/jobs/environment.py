# MOVED
# ruff: noqa
from onsave.jobs.processes import without_parent_job as scrubbed
