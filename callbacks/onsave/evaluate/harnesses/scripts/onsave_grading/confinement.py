"""Takes rights away from the calling process, for good: resource limits, Landlock and a seccomp filter."""

import ctypes
import errno
import os
import resource
import signal
import struct
import termios
from collections.abc import Iterator
from pathlib import Path

MAX_FILE_BYTES = 64 * 2**20
_MAX_OPEN_FILES = 64
_STACK_BYTES = 128 * 2**20  # for deep recursion. The kernel always keeps this much room below the stack

# Every other system call fails. Those that could reach another process, or a file's mode or owner, are left out.
_CALLS = """
    read readv pread64 write writev pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2 ftruncate fsync fdatasync
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents64 umask
    getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat
    brk mmap munmap mremap mprotect madvise msync mbind futex set_robust_list set_tid_address rseq arch_prctl
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait sigaltstack restart_syscall pause
    alarm getitimer setitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait socketpair getsockname recvfrom
    getpid getppid gettid getuid geteuid getgid getegid getgroups getpgrp getrusage getrlimit setrlimit getrandom
    uname sysinfo sched_getaffinity sched_yield getcpu exit exit_group
"""
# These are safe only inside bubblewrap's namespaces.
_CALLS_OF_SEVERAL_PROCESSES = """
    fork vfork execve wait4 waitid kill tgkill setsid setpgid getpgid prlimit64 fcntl flock utimensat sendfile
    bind listen accept accept4 connect shutdown getpeername getsockopt setsockopt sendto sendmsg recvmsg
"""
_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000
_PLAIN_FCNTL = (0, 1, 2, 3, 4, 1030)  # copy a descriptor, get and set its flags. F_SETOWN could signal any process
_AF_UNIX = 1
_ALL_BITS = 2**64 - 1
_ALLOW, _FAIL_WITH, _MASKED_EQUAL = 0x7FFF0000, 0x50000, 7  # from seccomp.h

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's calls, on every architecture
_WRITE_FILE, _READ_FILE, _READ_FOLDER = 2, 4, 8
_SET_PARENT_DEATH_SIGNAL, _SET_DUMPABLE, _SET_NO_NEW_PRIVILEGES = 1, 4, 38

_libc = ctypes.CDLL(None, use_errno=True)


def hide_from_children() -> None:
    """Without this, a child may open this process's memory and pipes under /proc."""
    _prctl(_SET_DUMPABLE, 0)


def limit_resources(seconds: int, memory: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    _prctl(_SET_NO_NEW_PRIVILEGES, 1)
    _checked("capset", _libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))  # root could raise the limits again
    limits = {
        resource.RLIMIT_CPU: 2 * seconds + 1,  # a last resort: the kernel's count is too rough on a busy machine
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: MAX_FILE_BYTES,
        resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (_within_hard_limit(kind, limit),) * 2)
    stack = resource.RLIMIT_STACK
    resource.setrlimit(stack, (_within_hard_limit(stack, _STACK_BYTES), resource.getrlimit(stack)[1]))


def _within_hard_limit(kind: int, limit: int) -> int:
    hard = resource.getrlimit(kind)[1]
    return limit if hard == resource.RLIM_INFINITY else min(limit, hard)


def restrict_files(readable: list[str], scratch: str) -> None:
    """With Landlock, allow only reading below `readable`, and writing below `scratch`."""
    version = _landlock(_CREATE_RULESET, None, 0, 1)
    all_rights = (1 << min(12 + version, 15)) - 1  # versions 2 and 3 each added one
    ruleset = _landlock(_CREATE_RULESET, struct.pack("Q", all_rights), 8, 0)
    rights = {path: _READ_FILE | (_READ_FOLDER if Path(path).is_dir() else 0) for path in readable}
    rights |= {"/dev/null": _READ_FILE | _WRITE_FILE, "/dev/urandom": _READ_FILE, scratch: all_rights}
    for path, allowed in rights.items():
        descriptor = os.open(path, os.O_PATH)
        _landlock(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
        os.close(descriptor)
    _landlock(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


class CallFilter:
    """A seccomp filter, built with libseccomp."""

    def __init__(self, may_fork: bool) -> None:
        self._library = ctypes.CDLL("libseccomp.so.2")
        self._library.seccomp_init.restype = ctypes.c_void_p
        # With ENOSYS, the C library falls back from a newer call, such as clone3, to an older one.
        self._filter = ctypes.c_void_p(self._library.seccomp_init(_FAIL_WITH | errno.ENOSYS))
        for name in (_CALLS + (_CALLS_OF_SEVERAL_PROCESSES if may_fork else "")).split():
            self._allow(name)
        for name, *condition in _conditional_calls(may_fork):
            self._allow(name, *condition)

    def apply(self) -> None:
        if (status := self._library.seccomp_load(self._filter)) < 0:
            raise OSError(f"seccomp: {os.strerror(-status)}")

    def _allow(self, name: str, argument: int | None = None, mask: int = 0, value: int = 0) -> None:
        if (number := self._library.seccomp_syscall_resolve_name(name.encode())) < 0:
            return  # this architecture does not have it
        condition = None if argument is None else struct.pack("IIQQ", argument, _MASKED_EQUAL, mask, value)
        status = self._library.seccomp_rule_add_array(self._filter, _ALLOW, number, int(bool(condition)), condition)
        if status < 0:
            raise OSError(f"libseccomp, the rule for {name}: {os.strerror(-status)}")


def _conditional_calls(may_fork: bool) -> Iterator[tuple[str, int, int, int]]:
    """Calls that are allowed if `argument & mask == value`: the name, the argument's position, the mask, the value."""
    for name, flags in (("open", 1), ("openat", 2)):  # before Linux 6.2, Landlock lets a reader truncate the file
        yield name, flags, os.O_TRUNC, 0
        yield name, flags, os.O_ACCMODE, os.O_WRONLY
        yield name, flags, os.O_ACCMODE, os.O_RDWR
    yield from (("ioctl", 1, _ALL_BITS, code) for code in (termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX))
    if may_fork:
        yield "clone", 0, _CLONE_NAMESPACES, 0
        yield "socket", 0, _ALL_BITS, _AF_UNIX
        kept = 0o666 if os.geteuid() == 0 else 0  # root owns the machine's /dev/null, and must not close it to others
        for name, mode in (("chmod", 1), ("fchmod", 1), ("fchmodat", 2)):
            yield name, mode, kept | 0o6000, kept
    else:
        yield "clone", 0, _CLONE_THREAD | _CLONE_NAMESPACES, _CLONE_THREAD
        yield "prlimit64", 0, _ALL_BITS, 0  # only its own
        yield "sendto", 4, _ALL_BITS, 0  # without an address, as asyncio does on its socket pair
        yield from (("fcntl", 1, _ALL_BITS, command) for command in _PLAIN_FCNTL)


def _landlock(call: int, *arguments: int | bytes | None) -> int:
    typed = (ctypes.c_long(each) if isinstance(each, int) else each for each in (call, *arguments))
    return _checked("Landlock", _libc.syscall(*typed))


def _prctl(option: int, value: int) -> None:
    _checked("prctl", _libc.prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0))))


def _checked(name: str, result: int) -> int:
    if result < 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
