# MOVED
# ruff: noqa
from onsave.run.preflight import preflight, job_problems, describe_destination
