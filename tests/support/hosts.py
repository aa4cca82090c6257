"""Two hosts on this machine. Each has its own network, host name and /etc/hosts, and a cable joins them."""

import ctypes
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.needs import missing

ADDRESSES = ("10.231.0.1", "10.231.0.2")
_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"
_NEW_NETWORK, _NEW_MOUNTS, _NEW_HOST_NAME = 0x40000000, 0x00020000, 0x04000000


@dataclass(frozen=True)
class Hosts:
    pids: list[int]  # of the processes that keep the two networks alive
    folder: Path

    def enter(self, *, name_is_loopback=False):
        """Call first in each rank, which then runs on the host of its number, as the only rank there.

        With `name_is_loopback` a host's name resolves to 127.0.1.1, as on Debian and Ubuntu.
        """
        rank, libc = int(os.environ["RANK"]), ctypes.CDLL(None, use_errno=True)
        with Path(f"/proc/{self.pids[rank]}/ns/net").open() as network:
            assert libc.setns(network.fileno(), _NEW_NETWORK) == 0
        assert libc.unshare(_NEW_MOUNTS | _NEW_HOST_NAME) == 0
        lines = [f"{'127.0.1.1' if name_is_loopback and n == rank else ADDRESSES[n]} host{n}\n" for n in (0, 1)]
        (names := self.folder / f"hosts-{rank}").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)  # so that the next line stays in this process
        subprocess.run(["mount", "--bind", names, "/etc/hosts"], check=True)
        socket.sethostname(f"host{rank}")
        os.environ.update(MASTER_ADDR=ADDRESSES[0], LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        del os.environ["GLOO_SOCKET_IFNAME"]


@pytest.fixture
def two_hosts(tmp_path):
    tools = all(shutil.which(name, path=_PATH) for name in ("unshare", "nsenter", "ip", "mount"))
    if not tools or subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        missing("two hosts are made of namespaces, which needs root, unshare, nsenter and ip")
    with ExitStack() as stack:
        command, pipes = ["unshare", "--net", "cat"], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [stack.enter_context(subprocess.Popen(command, bufsize=0, **pipes)) for _ in ADDRESSES]
        for holder in holders:  # once `cat` answers, its network exists
            holder.stdin.write(b".")
            assert holder.stdout.read(1) == b"."
        pids = [holder.pid for holder in holders]
        _ip(pids[0], f"link add cable type veth peer name cable netns {pids[1]}")
        for pid, address in zip(pids, ADDRESSES, strict=True):
            for line in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                _ip(pid, line)
        yield Hosts(pids, tmp_path)


def _ip(pid, line):
    subprocess.run(["nsenter", "--target", str(pid), "--net", "ip", *line.split()], check=True, env={"PATH": _PATH})
