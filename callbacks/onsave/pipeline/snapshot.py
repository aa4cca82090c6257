# MOVED
# ruff: noqa
from onsave.pipeline.collect import read_with_results as snapshot
