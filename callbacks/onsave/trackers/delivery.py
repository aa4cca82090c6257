"""Finds a training's trackers, and sends scores to them.

`locate` finds each tracker's run in the training process. `deliver` writes to it from a subprocess, so that a tracker
that hangs, crashes or changes global state cannot affect the caller.
"""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger, redact
from onsave.base.processes import module_command
from onsave.trackers.tracker import TRACKERS, RunAddress, Scores, load_tracker, without_user_info

_TIMEOUT = 120.0
_MAX_REASON_LENGTH = 500


def locate(report_to: list[str], args: Any) -> dict[str, RunAddress]:
    """How another process can reach the run of each supported tracker. `args` are the TrainingArguments, or None."""
    requested = {name.lower() for name in report_to}
    found = {}
    for name in TRACKERS:
        if name not in requested and "all" not in requested:
            continue
        try:
            if address := load_tracker(name).find(Path(args.output_dir) if args else None):
                found[name] = address
        except Exception as error:  # a broken tracker must not stop training
            if name in requested:
                logger.warning(without_user_info(f"benchmark scores will not be sent to {name}: {error}"))
    return found


def deliver(name: str, address: RunAddress, scores: list[Scores], *, timeout: float = _TIMEOUT) -> None:
    """Write each of `scores` at its own step. After an OnsaveError, the same call may be made again."""
    if not scores:
        return
    request = {"name": name, "address": address, "scores": [asdict(item) for item in scores], "timeout": timeout}
    try:
        reason = _run_sender(json.dumps(request).encode(), timeout)
    except subprocess.TimeoutExpired:
        reason = f"no answer in {timeout:g} s"
    except OSError as error:
        reason = str(error)
    if reason:
        raise OnsaveError(f"scores did not reach {name}: {redact(without_user_info(reason))[:_MAX_REASON_LENGTH]}")


def _run_sender(request: bytes, timeout: float) -> str | None:
    """Run the sender. Return why it failed, or None."""
    command = module_command("onsave.trackers.sender")
    # Output goes to a file: a tracker's own child processes would keep a pipe open.
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0) as sender,
    ):
        try:
            sender.communicate(request, timeout=timeout)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(sender.pid, signal.SIGKILL)
        if sender.returncode < 0:
            return f"its process was ended by signal {-sender.returncode}"
        return _last_line(output) if sender.returncode else None


def _last_line(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read().decode(errors="replace").strip().rpartition("\n")[2] or "its process failed silently"
