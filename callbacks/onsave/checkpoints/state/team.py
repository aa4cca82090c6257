# MOVED
# ruff: noqa
from onsave.checkpoints.ranks import RankGroup as Team
