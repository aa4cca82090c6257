# MOVED
# ruff: noqa
from onsave.pipeline.reconcile import sync
