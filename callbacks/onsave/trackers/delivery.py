"""Sends scores from a process of its own, where a tracker can hang, crash or set globals without harm."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict
from typing import IO

from onsave.base.errors import OnsaveError
from onsave.base.logging import redact
from onsave.base.processes import module_command
from onsave.trackers.known import Where
from onsave.trackers.places import without_user_info
from onsave.trackers.scores import Scores

_TIMEOUT = 120.0
_LONGEST_REASON = 500


def deliver(name: str, where: Where, scores: list[Scores], *, timeout: float = _TIMEOUT) -> None:
    """Write each of `scores` at its own step. After an OnsaveError, the same call may be made again."""
    if not scores:
        return
    request = {"name": name, "where": where, "scores": [asdict(item) for item in scores], "timeout": timeout}
    try:
        reason = _run(json.dumps(request).encode(), timeout)
    except subprocess.TimeoutExpired:
        reason = f"no answer in {timeout:g} s"
    except OSError as error:
        reason = str(error)
    if reason:
        raise OnsaveError(f"scores did not reach {name}: {redact(without_user_info(reason))[:_LONGEST_REASON]}")


def _run(request: bytes, timeout: float) -> str | None:
    """Why the delivery failed, if it did."""
    command = module_command("onsave.trackers.courier")
    # A file and not a pipe, which a tracker's helper process would hold open.
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0) as courier,
    ):
        try:
            courier.communicate(request, timeout=timeout)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(courier.pid, signal.SIGKILL)
        if courier.returncode < 0:
            return f"its process was ended by signal {-courier.returncode}"
        return _last_line(output) if courier.returncode else None


def _last_line(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read().decode(errors="replace").strip().rpartition("\n")[2] or "its process failed silently"
