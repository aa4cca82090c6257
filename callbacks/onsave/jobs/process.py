"""A child process, and the means to end it with everything that it started."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from onsave.jobs.launchers import Command
from onsave.jobs.rank import report_failed_start

if TYPE_CHECKING:
    import psutil

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def end_with_parent() -> None:
    """Get SIGTERM when the parent dies, even of `kill -9`, rather than hold the GPUs as an orphan."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _prepare_child() -> None:
    end_with_parent()
    # Slurm sends its warning to every process of a job. Launchers and data loaders inherit this and survive it,
    # and the ranks that install a handler act on it.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


class Process:
    def __init__(self, command: Command, cwd: str, env: dict[str, str], **streams: Any) -> None:
        self._family: set[psutil.Process] = set()
        self._popen: subprocess.Popen[bytes] | None = None
        try:
            # In a session of its own it gets Ctrl-C once, from us. A second one makes mpirun leave its ranks behind.
            self._popen = subprocess.Popen(
                command.argv,
                cwd=cwd,
                env=env | command.env,
                start_new_session=True,
                preexec_fn=_prepare_child,
                **streams,
            )
        except OSError as error:
            self._failure = report_failed_start(command.argv[0], error)

    def poll(self) -> int | None:
        """The exit status as a shell gives it, or None while the process runs."""
        status = self._popen.poll() if self._popen else self._failure
        return 128 - status if status and status < 0 else status

    def warn(self) -> None:
        """Tell the ranks that the job's time is nearly up."""
        self._signal_family(signal.SIGUSR1)

    def stop(self, signum: int) -> None:
        """Ask it to end. A launcher passes that on to its ranks."""
        self._note_family()
        if self._popen and self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._popen.pid, signum)

    def kill(self) -> None:
        """Kill it, and those of its descendants that were alive at any `stop`."""
        self._signal_family(signal.SIGKILL)
        if self._popen:
            self._popen.wait()

    def _note_family(self) -> None:
        """A process group would miss torchrun's ranks, which have sessions of their own."""
        import psutil

        if self._popen and self.poll() is None:
            with suppress(psutil.Error):
                child = psutil.Process(self._popen.pid)
                self._family |= {child, *child.children(recursive=True)}

    def _signal_family(self, signum: int) -> None:
        import psutil

        self._note_family()
        for member in self._family:
            with suppress(psutil.Error):
                member.send_signal(signum)
