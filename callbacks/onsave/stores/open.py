# MOVED
# ruff: noqa
from onsave.stores.registry import open_store
