# MOVED
# ruff: noqa
from onsave.pipeline.publish import PublishLane as Uploads, mark_pending as reopen
