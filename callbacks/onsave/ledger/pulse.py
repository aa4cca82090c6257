# MOVED
# ruff: noqa
from onsave.ledger.heartbeat import Heartbeat as Pulse, keep_beating as beating
