"""The jobs that `--step` and `--benchmark` choose."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from onsave.base.errors import BadInput, unknown
from onsave.ledger.job import BenchmarkJob
from onsave.ledger.save import Save
from onsave.ledger.view import RunView


@dataclass(frozen=True)
class Selection:
    """Steps and benchmarks. Where none is named, all are meant."""

    steps: Collection[int] = ()
    benchmarks: Collection[str] = ()

    def has_step(self, step: int) -> bool:
        return not self.steps or step in self.steps

    def has_benchmark(self, name: str) -> bool:
        return not self.benchmarks or name in self.benchmarks

    def jobs(self, saves: Iterable[Save]) -> list[tuple[Save, BenchmarkJob]]:
        chosen = (save for save in saves if self.has_step(save.step))
        return [(save, job) for save in chosen for job in save.jobs.values() if self.has_benchmark(job.benchmark)]

    def check(self, view: RunView, new_benchmarks: Iterable[str] = ()) -> None:
        """Raise if the run has no such step or benchmark."""
        steps = {save.step for save in view.saves}
        for step in sorted(set(self.steps) - steps):
            nearest = f" The nearest is {min(steps, key=lambda other: abs(other - step))}." if steps else ""
            raise BadInput(f"--step: the run in {view.root.parent} has no step {step}.{nearest}")
        names = {*view.benchmarks, *new_benchmarks, *(name for save in view.saves for name in save.jobs)}
        for name in sorted(set(self.benchmarks) - names):
            raise BadInput(f"--benchmark: {unknown('benchmark', name, names) if names else 'the run has none.'}")
