# MOVED
# ruff: noqa
from onsave.ledger.backlog import Goal, Backlog, state_to_send
