# MOVED
# ruff: noqa
from onsave.pipeline.retention import Candidate, steps_to_delete as doomed
