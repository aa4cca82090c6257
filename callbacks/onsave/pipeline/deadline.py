# MOVED
# ruff: noqa
from onsave.stores.store import with_timeout as within
