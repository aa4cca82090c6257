"""The errors that all readers of checkpoint files raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onsave.base.errors import OnsaveError


class DamagedCheckpoint(OnsaveError):
    """A file of a checkpoint is missing, is truncated or has invalid content."""


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn any exception in the block into an error that names the file. Damaged data can raise any type."""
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
    """Raise an error unless the file has at least `needed` bytes."""
    with parsing(path):
        size = path.stat().st_size
    if size < needed:
        raise DamagedCheckpoint(f"{path} is cut short: it has {size:,} of {needed:,} bytes")
