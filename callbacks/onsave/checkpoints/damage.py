"""One way to say that a checkpoint's file cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onsave.base.errors import OnsaveError


class DamagedCheckpoint(OnsaveError):
    """A file of a checkpoint is missing, cut short or not what its name says."""


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong in the block: damaged bytes can make a parser raise anything."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} is missing") from None
    except OnsaveError:
        raise
    except OSError as error:
        raise OnsaveError(f"{path} cannot be read: {error.strerror or error}") from None
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is damaged or cut short: {str(error) or type(error).__name__}") from None


def check_size(path: Path, needed: int) -> None:
    with parsing(path):
        size = path.stat().st_size
    if size < needed:
        raise DamagedCheckpoint(f"{path} is cut short: it has {size:,} of {needed:,} bytes")
