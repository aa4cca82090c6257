"""A plan is a benchmark together with where it runs. Records name plans, so a later recipe changes no earlier job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from onsave.settings.benchmarks import BenchmarkSettings
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings

SCHEDULING_KEYS = ("scheduler", "slurm", "local", "ray", "cluster", "max_jobs", "job_retries")


@dataclass(frozen=True)
class Plan:
    benchmark: BenchmarkSettings
    scheduling: Settings  # only its scheduling keys count
    cwd: Path

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        benchmark = BenchmarkSettings.model_validate(stored["benchmark"])
        return cls(benchmark, stored_settings(stored["scheduling"]), Path(stored["cwd"]))

    def stored(self) -> dict[str, Any]:
        return {
            "benchmark": self.benchmark.stored(),
            "scheduling": {key: value for key, value in self.scheduling.stored().items() if key in SCHEDULING_KEYS},
            "cwd": str(self.cwd),
        }


def is_due(every: int | None, step: int, last: bool) -> bool:
    return last or every is None or step % every == 0
