# MOVED
# ruff: noqa
from onsave.settings.recipe import apply_environment
