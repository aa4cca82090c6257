"""Scores sent to the experiment trackers in `report_to`.

Each tracker has a module with two functions: `find`, which runs in the training process, and `write`, which runs in a
process of its own. Importing this package imports no tracker.
"""

from onsave.trackers.delivery import deliver
from onsave.trackers.known import locate
from onsave.trackers.scores import Scores

__all__ = ["Scores", "deliver", "locate"]
