# MOVED
# ruff: noqa
from onsave.checkpoints.formats.with_torch import (
    DcpReader as Shards,
    copy_local_part as fill,
    first_cause,
    load_copy,
    load_file,
)
