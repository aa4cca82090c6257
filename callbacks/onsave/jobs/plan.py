"""A job as its own processes know it: plain data, stored as JSON, so that users' text never enters a script."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from onsave.base.files import read_json, write_json
from onsave.base.processes import module_command
from onsave.jobs.folder import PLAN

PREEMPTED_FILE = "ONSAVE_PREEMPTED_FILE"  # a rank creates this file to ask for a requeue: torchrun hides exit statuses


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    scheduler: str
    command: list[str]
    cwd: str
    env: Mapping[str, str]
    launcher: str
    launcher_config: str | None
    slots: list[int]  # the number of processes on each node
    hosts: list[str]  # the nodes' names, if a hostfile gives them
    master_port: int | None
    gpus: int
    cpus: int | None
    memory: int | None
    time_limit: int | None  # seconds
    grace: float
    requeues: int

    @property
    def nodes(self) -> int:
        return len(self.slots)

    @property
    def world_size(self) -> int:
        return sum(self.slots)

    def store(self, folder: Path) -> None:
        write_json(folder / PLAN, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**read_json(folder / PLAN))

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def runner_command(folder: Path, *options: str) -> list[str]:
    return module_command("onsave.jobs.runner", str(folder.absolute()), *options)
