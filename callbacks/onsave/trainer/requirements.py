# MOVED
# ruff: noqa
from onsave.trainer.arguments import argument_problems, NOTHING_TO_RESUME
