# MOVED
# ruff: noqa
from onsave.trl.internals import command_named, commands, flags_of, with_accelerate_config
