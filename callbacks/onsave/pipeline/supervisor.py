"""Starts the worker from the training process, and starts it again when it dies."""

import os
import secrets
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from onsave.base.logging import logger, repeat_warnings
from onsave.base.processes import module_command
from onsave.jobs.environment import scrubbed
from onsave.ledger.ledger import Ledger
from onsave.pipeline import worker

_QUICK_DEATHS = 5  # in a row, after which a process that is about to exit stops waiting


class Supervisor:
    def __init__(self, ledger: Ledger, token: str | None) -> None:
        self._ledger = ledger
        self._token = token
        self._owner = secrets.token_hex(8)
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._process: psutil.Process | None = None
        self._started_at = 0.0
        self._quick_deaths = 0
        self._log_position = ledger.worker_log.stat().st_size if ledger.worker_log.exists() else 0
        self._draining = False
        self._released = threading.Event()

    @property
    def is_released(self) -> bool:
        return self._released.is_set()

    def start(self) -> None:
        self._write_note()
        self._spawn()
        threading.Thread(target=self._watch, name="onsave-supervisor", daemon=True).start()

    def release(self) -> None:
        """Tell the worker that no more checkpoints will come. It exits when its work is done."""
        with self._lock:
            if not self._draining and self._is_wanted():
                self._draining = True
                self._write_note()
            self._released.set()

    def tend(self) -> bool:
        """Pass the worker's warnings on, and replace it if it has died. False once there is nothing to wait for."""
        with self._lock:
            self._relay_warnings()
            if self._child:
                self._child.poll()
            if self._process and worker.is_alive(self._process):
                return True
            if not self._is_wanted():
                return False
            if time.monotonic() - self._started_at >= min(2**self._quick_deaths, 60) - 1:
                self._quick_deaths = self._quick_deaths + 1 if time.monotonic() - self._started_at < 120 else 0
                logger.warning(f"the upload worker died, and is started again. Its log is {self._ledger.worker_log}")
                self._spawn()
            return self._quick_deaths < _QUICK_DEATHS

    def stop(self) -> None:
        self.release()
        if self._process:
            with suppress(psutil.Error):
                self._process.terminate()

    def _is_wanted(self) -> bool:
        return self._ledger.read_note(worker.NOTE).get("owner") == self._owner

    def _watch(self) -> None:
        while not self._released.wait(1):
            with suppress(OSError):  # a full disk or no memory to fork may pass
                self.tend()

    def _write_note(self) -> None:
        pid = self._process.pid if self._process else None
        self._ledger.write_note(worker.NOTE, {"owner": self._owner, "pid": pid, "draining": self._draining})

    def _spawn(self) -> None:
        argv = module_command(worker.__name__, str(self._ledger.output_dir), str(os.getpid()), self._owner)
        env = scrubbed(os.environ) | ({"HF_TOKEN": self._token} if self._token else {})
        self._started_at = time.monotonic()
        with self._ledger.worker_log.open("ab") as log:
            self._child = subprocess.Popen(
                [*argv, "--detach"] if "ray" in sys.modules else argv,  # Ray kills the children of a finished trial
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
                start_new_session=True,
            )
        with self._child.stdout as told, suppress(ValueError, psutil.Error):  # type: ignore[union-attr]
            self._process = psutil.Process(int(told.readline()))
            self._write_note()

    def _relay_warnings(self) -> None:
        with suppress(OSError), self._ledger.worker_log.open("rb") as log:
            log.seek(self._log_position)
            text = log.read().decode(errors="replace")
            self._log_position = log.tell()
            if self._process:
                repeat_warnings(text, self._process.pid)
