"""Runs untrusted Python with no secrets, no network, one folder to write to, and limits on what it uses.

Files and other processes are hidden by bubblewrap, or else by Landlock. Both get the same seccomp filter and limits.
Run as a module, it prints why no sandbox works in this interpreter, or nothing.
"""

import errno
import importlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

BUBBLEWRAP, LANDLOCK = "bubblewrap", "Landlock"
_PACKAGE = Path(__file__).resolve().parent
_START = "import sys; sys.path.append({!r}); from onsave_grading.supervisor import main; sys.path.pop(); main()"
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/include", "/usr/local/lib", "/usr/share/zoneinfo"),
)
_VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONINTMAXSTRDIGITS": "0",
    "MALLOC_ARENA_MAX": "2",  # each arena reserves 64 MiB of the memory limit
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"),
}
_PROBE = """
import _socket, time
{imports}
time.sleep(0.05)  # so that the supervisor checks the limits once
for attempt in (lambda: open(input()), lambda: _socket.socket()):
    try:
        attempt()
    except OSError:
        continue
    raise RuntimeError("a test program was not confined")
"""
_EXTENSIONS = ("hashlib", "decimal", "zlib", "ctypes")  # they load shared libraries, which the sandbox must show
_SCRATCH = "/onsave-scratch"  # not /tmp, where a mounted environment would count as the program's files
_MAX_WORKERS = 32
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class SandboxError(RuntimeError):
    """The sandbox itself failed. This says nothing about the program, so it must never become a score."""


@dataclass(frozen=True)
class SandboxLimits:
    seconds: int  # of CPU time, for each run
    memory: int = 4 * 2**30
    may_fork: bool = False  # needs bubblewrap


@dataclass(frozen=True)
class ProgramRun:
    error: str | None  # an exception, a crash or a limit. sys.exit() is none
    finished: bool  # whether it came to the end of its code
    output: str


class Sandbox:
    """A context manager for the runs of one program. They share a scratch folder, and each is a new process.

    `prelude` is trusted code that runs before the program. `files` may be read, besides Python and its libraries.
    """

    def __init__(
        self, limits: SandboxLimits, prelude: str = "", files: Sequence[str] = (), mechanism: str | None = None
    ) -> None:
        self._mechanism = mechanism or working_mechanism(limits.may_fork)
        self._readable = [*_libraries(), *files]
        self._settings = {**asdict(limits), "prelude": prelude, "readable": self._readable}
        self._settings["has_namespaces"] = self._mechanism == BUBBLEWRAP

    def __enter__(self) -> "Sandbox":
        try:
            return self._start()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _no_room(error.errno) from error
            raise

    def _start(self) -> "Sandbox":
        with ExitStack() as stack:
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="onsave-", ignore_cleanup_errors=True))
            (scratch := Path(private, "scratch")).mkdir()
            self._log = Path(private, "log")
            command = [os.path.realpath(sys.executable), "-S", "-c", _START.format(str(_PACKAGE.parent))]
            home = str(scratch)
            if self._mechanism == BUBBLEWRAP:
                command, home = [*_bubblewrap(self._readable, scratch), *command], _SCRATCH
            paths = {"PYTHONPATH": _python_path(), "LD_LIBRARY_PATH": _library_path()}
            variables = {name: os.pathsep.join(folders) for name, folders in paths.items() if folders}
            self._process = subprocess.Popen(
                command,
                cwd=scratch,
                env={**_VARIABLES, **variables, "HOME": home, "TMPDIR": home},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._log.open("wb")),
            )
            stack.callback(self._process.communicate)  # at the end of its input, the supervisor ends
            self._send(self._settings)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            self._process.kill()
        self._stack.close()

    def run(self, *sources: str, stdin: str = "", module: str = "__main__") -> ProgramRun:
        """Run the sources one after another, in one module of this name."""
        assert self._process.stdout
        self._send({"sources": sources, "stdin": stdin, "module": module})
        if not (reply := self._process.stdout.readline()).endswith(b"\n"):
            status = self._process.wait()
            reason = self._log.read_text(errors="replace").strip().rpartition("\n")[2] or f"status {status}"
            raise SandboxError(f"the sandbox with {self._mechanism} failed: {reason.rstrip('.')}.")
        if "no_room" in (fields := json.loads(reply)):
            raise _no_room(fields["no_room"])
        return ProgramRun(**fields)

    def _send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `run` reports it, with the reason
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()


def _no_room(number: int) -> SandboxError:
    return SandboxError(
        f"the sandbox cannot write to {tempfile.gettempdir()}: {os.strerror(number)}. Make room there, or set TMPDIR "
        "to another folder."
    )


@cache
def working_mechanism(may_fork: bool) -> str:
    """The first mechanism that confines a test program on this machine."""
    if sys.platform != "linux":
        raise SandboxError("model-written code needs a sandbox, which only Linux has. Run this benchmark on Linux.")
    reasons = []
    for mechanism in [BUBBLEWRAP] if may_fork else [BUBBLEWRAP, LANDLOCK]:
        try:
            with tempfile.NamedTemporaryFile() as hidden, Sandbox(SandboxLimits(5), mechanism=mechanism) as sandbox:
                run = sandbox.run(_probe(), stdin=hidden.name)
            if run.finished:
                return mechanism
            reasons.append(f"the sandbox with {mechanism} failed: {run.error}.")
        except (SandboxError, OSError) as error:
            reasons.append(str(error))
    if any("ImportError" in reason or "ModuleNotFoundError" in reason for reason in reasons):
        raise SandboxError(
            f"model-written code needs a sandbox, and Python misses a library there ({' '.join(reasons)}) Add the "
            "library's folder, `lib` or `lib64`, to LD_LIBRARY_PATH."
        )
    other = "" if may_fork else " Linux 5.13 or later with Landlock turned on works too, also in a container."
    raise SandboxError(
        f"model-written code needs a sandbox, and none works here ({' '.join(reasons)}) Install bubblewrap and "
        f"libseccomp (`apt install bubblewrap libseccomp2`), and allow user namespaces.{other}"
    )


def _probe() -> str:
    imports = []
    for name in _EXTENSIONS:
        with suppress(ImportError):
            imports.append(f"import {importlib.import_module(name).__name__}")
    return _PROBE.format(imports="\n".join(imports))


def in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """One thread for each of the job's CPUs. The first error cancels the rest."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_WORKERS)) as pool:
        return list(pool.map(function, items))


def _bubblewrap(readable: list[str], scratch: Path) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise SandboxError("bubblewrap is not installed.")
    command = [program, "--unshare-all", "--cap-drop", "ALL", "--as-pid-1", "--new-session", "--die-with-parent"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for path in (_SCRATCH, "/tmp", "/dev/shm"):
        command += ["--bind", str(scratch), path]
    for path in readable:
        command += ["--ro-bind", path, path]
    for path in ("/proc", "/dev", "/"):
        command += ["--remount-ro", path]
    return [*command, "--chdir", _SCRATCH, "--"]


@cache
def _libraries() -> list[str]:
    """What Python needs. Not a whole prefix, which may be the home or the project, and may hold pip's passwords."""
    python = Path(os.path.realpath(sys.executable))
    own = [python, *(prefix / "lib" for prefix in (python.parents[1], Path(sys.base_prefix), Path(sys.prefix)))]
    paths = sorted({_PACKAGE, *own, *map(Path, (*_SYSTEM, *_python_path(), *_library_path()))})
    paths = [path for path in paths if path.exists()]
    return [str(path) for path in paths if not any(parent in paths for parent in path.parents)]


def _python_path() -> list[str]:
    """The standard library and the installed packages, without the project's own folders."""
    standard = Path(sysconfig.get_path("stdlib"))
    is_installed = ("site-packages", "dist-packages", "lib-dynload")
    return [path for path in sys.path if Path(path) == standard or Path(path).name in is_installed]


def _library_path() -> list[str]:
    """Where a cluster's modules put the libraries of Python itself."""
    folders = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return [str(folder) for folder in folders if folder.is_absolute() and folder.name in ("lib", "lib64")]


if __name__ == "__main__":
    try:
        working_mechanism(may_fork="--may-fork" in sys.argv)
    except SandboxError as problem:
        print(problem)
