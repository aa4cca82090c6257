"""Where a tracker keeps its runs: addresses that are safe to store, and paths that must still be there."""

import re
from pathlib import Path

from onsave.base.errors import OnsaveError

_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")


def without_user_info(text: str) -> str:
    return _USER_INFO.sub("", text)


def without_credentials(url: str) -> str:
    """Passwords and tokens travel before the host or in the query."""
    return without_user_info(url).partition("?")[0]


def existing(path: str) -> Path:
    """Trackers create what is missing, and scores would vanish into a new store that nobody looks at."""
    if not Path(path).exists():
        raise OnsaveError(f"{path} is not there. Run onsave sync on a machine that has it.")
    return Path(path)
