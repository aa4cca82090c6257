# MOVED
# ruff: noqa
from onsave.pipeline.dispatch import BenchmarkPlan as Plan, SCHEDULING_KEYS, is_due
