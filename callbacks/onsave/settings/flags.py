# MOVED
# ruff: noqa
from onsave.trl.flags import Flag, recipe_of, split_flags, words_of
