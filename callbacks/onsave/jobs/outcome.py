# MOVED
# ruff: noqa
from onsave.jobs.folder import JobStatus, recorded_outcome
