# MOVED
# ruff: noqa
from onsave.jobs.slurm.client import SlurmError, run_slurm as slurm
