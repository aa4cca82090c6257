# MOVED
# ruff: noqa
from onsave.jobs.schedulers import current_allocation


# These two are now attributes of `current_allocation()`. Change their callers by hand.
def current_job_id() -> str | None:
    return allocation.job_id if (allocation := current_allocation()) else None


def end_time() -> float | None:
    return allocation.end_time() if (allocation := current_allocation()) else None
