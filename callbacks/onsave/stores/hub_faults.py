# MOVED
# ruff: noqa
from onsave.stores.hub_errors import (
    translate_hub_errors as sorted_faults,
    set_timeout_for_all_calls as bound_every_call,
)
