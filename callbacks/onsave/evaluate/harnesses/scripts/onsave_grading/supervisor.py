"""The first process of a sandbox. For each request it forks a child, which confines itself and runs the code.

It reads JSON lines, first the settings and then the requests, and answers each request with one line. It is a new
interpreter, so the children inherit nothing of the harness's memory.
"""

import errno
import json
import os
import signal
import site
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from .confinement import MAX_FILE_BYTES, CallFilter, hide_from_children, limit_resources, restrict_files

MAX_THREADS = 64  # of all its processes together
MAX_SCRATCH_BYTES = 256 * 2**20
_WALL_TIME_FACTOR = 10  # the limit is on CPU time, so that a busy machine does not change a score
_CHECK_EVERY = 0.02  # seconds
_ORDINARY_MEMORY_KIB = 2**20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_MARKS = 3  # the descriptor on which the child says how far it came
_CONFINED, _FINISHED, _EXITED = b"c", b"f", b"e"


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    settings = json.loads(requests.readline())
    hide_from_children()
    calls = CallFilter(settings["may_fork"])
    site.setquit()
    exec(settings["prelude"], {})  # so that the children find its modules imported
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    for line in requests:
        request = json.loads(line)
        try:
            files = [_unnamed_file(text) for text in (request.pop("stdin"), "", "", "")]
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            print(json.dumps({"no_room": error.errno}), file=replies, flush=True)
            return
        if not (child := os.fork()):
            requests.close()
            replies.close()
            _confine(settings, calls, files)
            _execute([settings["prelude"], *request["sources"]], request["module"])
            return  # Python's normal exit waits for the program's threads, and flushes its output
        limit, status, usage = _wait(child, settings)
        no_room = _try_to_write()  # while the program's output still takes its room
        os.close(files[0])
        output, errors, marks = map(_read_and_close, files[1:])
        no_room = no_room or next((each for each in _NO_ROOM if status and b"[Errno %d]" % each in errors), None)
        if no_room and not limit and _is_scratch_full():
            limit = "files"
        if no_room and limit != "files":
            print(json.dumps({"no_room": no_room}), file=replies, flush=True)
            return
        if not marks.startswith(_CONFINED):
            sys.exit(_last_line(errors) or "the child ended before it was confined")
        if status == -signal.SIGKILL and not limit:
            if usage.ru_utime + usage.ru_stime > settings["seconds"]:
                limit = "time"
            elif usage.ru_maxrss > _ORDINARY_MEMORY_KIB:
                limit = "memory"
            else:  # it may have been a right answer
                sys.exit("the system killed a program that kept its limits. Give the job more memory")
        reply = {
            "error": f"it exceeded the limit on {limit}" if limit else _error_of(status, marks, errors),
            "finished": _FINISHED in marks,
            "output": output.decode(errors="replace"),
        }
        print(json.dumps(reply), file=replies, flush=True)


def _unnamed_file(text: str) -> int:
    """Not a pipe, because programs ask for the size of their input, and a file's size is limited."""
    path = Path(os.urandom(16).hex())
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    path.unlink()
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
    return descriptor


def _try_to_write() -> int | None:
    """The error number, if the disk is full. The program may have had no room to say so."""
    try:
        os.close(_unnamed_file("x" * 4096))
    except OSError as error:
        return error.errno if error.errno in _NO_ROOM else None
    return None


def _read_and_close(descriptor: int) -> bytes:
    with os.fdopen(descriptor, "rb") as file:
        file.seek(0)
        return file.read(MAX_FILE_BYTES)


def _last_line(errors: bytes) -> str:
    return errors[-1000:].decode(errors="replace").strip().rpartition("\n")[2]


def _error_of(status: int, marks: bytes, errors: bytes) -> str | None:
    if status == 0 or (status > 0 and _EXITED in marks):
        return None
    return _last_line(errors) or f"it ended with status {status}"


def _confine(settings: dict[str, Any], calls: CallFilter, files: list[int]) -> None:
    for number, descriptor in enumerate(files):
        os.dup2(descriptor, number)
    os.closerange(len(files), max(files) + 1)
    sys.stdin = sys.__stdin__ = os.fdopen(0, encoding="utf-8", closefd=False)  # type: ignore[misc]
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    os.umask(0)  # the scratch folder is inside a private one
    limit_resources(settings["seconds"], settings["memory"])
    if not settings["has_namespaces"]:
        restrict_files(settings["readable"], ".")
    calls.apply()
    os.write(_MARKS, _CONFINED)


def _execute(sources: list[str], name: str) -> None:
    sys.modules[name] = module = ModuleType(name)
    try:
        for source in sources:
            exec(compile(source, "<program>", "exec", dont_inherit=True), vars(module))
    except SystemExit:
        os.write(_MARKS, _EXITED)
        raise
    os.write(_MARKS, _FINISHED)


def _wait(child: int, settings: dict[str, Any]) -> tuple[str | None, int, Any]:
    """The limit for which the child was killed, if any, its exit status, and its use of resources."""
    deadline, limit = time.monotonic() + _WALL_TIME_FACTOR * settings["seconds"], None
    while True:
        signal.sigtimedwait([signal.SIGCHLD], _CHECK_EVERY)
        ended, status, usage = os.wait4(child, os.WNOHANG)
        if ended:
            return limit, os.waitstatus_to_exitcode(status), usage
        if limit := limit or ("time" if time.monotonic() > deadline else _exceeded_limit(child, settings)):
            os.kill(child, signal.SIGKILL)  # any other processes end with the namespace


def _exceeded_limit(child: int, settings: dict[str, Any]) -> str | None:
    """Checks the sums, for which the kernel has no limits that work without root and also for root."""
    threads = memory = ticks = 0
    for process in Path("/proc").glob("[0-9]*") if settings["may_fork"] else [Path(f"/proc/{child}")]:
        with suppress(FileNotFoundError, ProcessLookupError):
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            threads, memory = threads + int(fields[17]), memory + int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
            ticks += int(fields[11]) + int(fields[12])
        if threads > MAX_THREADS:
            return "processes and threads"
    if ticks > settings["seconds"] * os.sysconf("SC_CLK_TCK"):
        return "time"
    if memory > settings["memory"]:
        return "memory"
    return "files" if _is_scratch_full() else None


def _is_scratch_full() -> bool:
    size, paths = 0, [Path()]
    while paths and size <= MAX_SCRATCH_BYTES:
        try:
            size += max((path := paths.pop()).lstat().st_size, 2**16)  # so that the number of files is limited too
            if not path.is_symlink() and path.is_dir():
                paths += path.iterdir()
        except FileNotFoundError:
            continue
        except OSError:  # a folder that cannot be measured
            return True
    return size > MAX_SCRATCH_BYTES
