# MOVED
# ruff: noqa
from onsave.report import printable
