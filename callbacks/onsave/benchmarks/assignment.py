"""What a job is told through its environment."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onsave.base.files import FORMAT, parse_json
from onsave.benchmarks.revision import Revision
from onsave.settings.benchmarks import BenchmarkSettings

_DETAILS = "ONSAVE_ASSIGNMENT"  # read by onsave's own entry points only


@dataclass(frozen=True, kw_only=True)
class Assignment:
    benchmark: BenchmarkSettings
    revision: Revision
    result: Path
    objects: Path
    gpus: int
    gpu_memory: int | None

    def to_env(self) -> dict[str, str]:
        env = {
            "ONSAVE_MODEL": self.revision.model,
            "ONSAVE_REVISION": self.revision.commit,
            "ONSAVE_STEP": str(self.revision.step),
            "ONSAVE_SYSTEM_PROMPT": self.revision.system_prompt,
            "ONSAVE_RESULT": str(self.result),
        }
        if self.benchmark.command:
            return env
        details = {
            "format": FORMAT,
            "benchmark": self.benchmark.model_dump(mode="json", exclude_defaults=True, exclude={"resolved": {"sizer"}}),
            "facts": self.revision.facts,
            "objects": str(self.objects),
            "gpus": self.gpus,
            "gpu_memory": self.gpu_memory,
        }
        return {**env, _DETAILS: json.dumps(details)}

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> Self:
        details = parse_json(env[_DETAILS].encode(), _DETAILS)
        benchmark = BenchmarkSettings.model_validate(details["benchmark"])
        revision = Revision(
            model=env["ONSAVE_MODEL"],
            commit=env.get("ONSAVE_REVISION", ""),
            step=int(env["ONSAVE_STEP"]),
            facts=details["facts"],
            system_prompt=benchmark.system_prompt or "",
        )
        return cls(
            benchmark=benchmark,
            revision=revision,
            result=Path(env["ONSAVE_RESULT"]),
            objects=Path(details["objects"]),
            gpus=details["gpus"],
            gpu_memory=details["gpu_memory"],
        )
