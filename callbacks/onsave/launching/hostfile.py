"""Reads hostfiles: one `host slots=N` per line, with the master first."""

import re
from pathlib import Path

from onsave.base.errors import BadInput, Problem, warn_or_raise
from onsave.base.files import decoded

_HOST = re.compile(r"\w[\w.@-]*", re.ASCII)  # it becomes an argument of ssh, so it must not look like an option


def read_hostfile(path: Path) -> dict[str, int]:
    """The slots of each host, in the file's order. A host without a count has one."""
    try:
        text = decoded(path.read_bytes())
    except OSError as error:
        raise BadInput(f"the hostfile {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"the hostfile {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    hosts: dict[str, int] = {}
    problems = []
    for number, line in enumerate(text.split("\n"), start=1):
        if words := line.partition("#")[0].split():
            try:
                hosts[words[0]] = _parse_slots(words[0], " ".join(words[1:]), hosts)
            except ValueError as error:
                problems.append(Problem(str(error), place=f"{path}, line {number}"))
    if not hosts and not problems:
        problems.append(Problem('there is no host. Write one per line, as "node1 slots=8".', place=f"{path}, line 1"))
    warn_or_raise(problems)
    return hosts


def _parse_slots(host: str, rest: str, earlier: dict[str, int]) -> int:
    if not _HOST.fullmatch(host):
        raise ValueError(f'"{host}" is not a host name. Write "name slots=N".')
    if host.lower() in map(str.lower, earlier):
        raise ValueError(f'the host "{host}" is listed twice. Keep one line, with all its slots.')
    if not (match := re.fullmatch(r"(?i)slots ?= ?0*([1-9][0-9]{0,5})", rest or "slots=1")):
        raise ValueError(f'"{rest}" is not a number of slots. Write "{host} slots=N", with N at least 1.')
    return int(match[1])
