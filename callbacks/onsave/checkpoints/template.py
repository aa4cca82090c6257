# MOVED
# ruff: noqa
from onsave.checkpoints.export.template import loaded_dtypes, write_template
