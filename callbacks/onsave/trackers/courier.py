"""The process that `deliver` starts. It reads one request from standard input; if it fails, its last line says why."""

import json
import os
import signal
import sys
import threading

from onsave.base.errors import Exit, OnsaveError
from onsave.trackers.known import tracker
from onsave.trackers.scores import Scores


def main() -> Exit:
    request = json.load(sys.stdin)
    # If the caller is killed, nobody else would end a tracker that hangs.
    threading.Timer(2 * request["timeout"], os.killpg, (os.getpid(), signal.SIGKILL)).start()
    try:
        tracker(request["name"]).write(request["where"], [Scores(**item) for item in request["scores"]])
    except Exception as error:
        print("\n" + " ".join(_reason(error).split()), file=sys.stderr, flush=True)
        return Exit.FAILED
    return Exit.OK


def _reason(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error}. Install it for {sys.executable}, then run onsave sync."
    return str(error) if isinstance(error, OnsaveError) else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    os._exit(main())  # a tracker's exit handlers could wait on its server, or print after the reason
