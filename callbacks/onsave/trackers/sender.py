"""The subprocess that `deliver` starts. It reads one request from stdin. On failure, its last line says why."""

import json
import os
import signal
import sys
import threading

from onsave.base.errors import Exit, OnsaveError
from onsave.trackers.tracker import Scores, load_tracker


def main() -> Exit:
    request = json.load(sys.stdin)
    # The caller enforces the timeout. This timer ends a hanging tracker if the caller has been killed.
    threading.Timer(2 * request["timeout"], os.killpg, (os.getpid(), signal.SIGKILL)).start()
    try:
        load_tracker(request["name"]).write(request["address"], [Scores(**item) for item in request["scores"]])
    except Exception as error:
        print("\n" + " ".join(_reason(error).split()), file=sys.stderr, flush=True)
        return Exit.FAILED
    return Exit.OK


def _reason(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error}. Install it for {sys.executable}, then run onsave sync."
    return str(error) if isinstance(error, OnsaveError) else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    os._exit(main())  # skip exit handlers: a tracker's could wait for its server, or print after the reason
