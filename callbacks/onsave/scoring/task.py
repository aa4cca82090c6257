"""One benchmark of one revision, and the job that measures it."""

import re
from dataclasses import dataclass
from typing import Any

from onsave.base.files import id_of
from onsave.benchmarks.job import CurveEngine, build_job
from onsave.benchmarks.plan import BenchmarkPlan
from onsave.benchmarks.resolve import definition_of
from onsave.benchmarks.revision import Revision
from onsave.jobs.job import Job, JobPostponed
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import Assignment, Attempt
from onsave.ledger.save import Save
from onsave.ledger.view import RunView
from onsave.settings.jobs import ClusterSettings
from onsave.stores.registry import open_store_of, pretrained_name
from onsave.stores.store import StoreUnavailable


@dataclass(frozen=True)
class Task:
    save: Save
    plan: BenchmarkPlan

    @property
    def benchmark(self) -> str:
        return self.plan.benchmark.name

    def new_attempt(self, view: RunView, plan_id: str) -> Attempt:
        """Every process computes the same name. Each attempt has its own, so the scheduler cannot mix them up."""
        job, definition = self.save.jobs.get(self.benchmark), definition_of(self.plan.benchmark)
        request, number = (job.request.number, job.next_attempt) if job else (0, 0)
        label = re.sub(r"[^A-Za-z0-9_.]+", "_", self.benchmark)[:32]
        digest = id_of({"commit": self.save.commit, "benchmark": self.benchmark, "definition": definition})[:6]
        name = f"onsave-{view.run.run_id[:8]}-{self.save.step}-{label}-{digest}-{number}"
        assignment = Assignment(request=request, number=number, plan=plan_id, definition=definition, folder=name)
        return Attempt(
            name=name,
            sequence=view.last_attempt + 1,
            run_id=view.run.run_id,
            output_dir=str(view.root.parent.resolve()),
            benchmarks={self.benchmark: assignment},
            scheduler=self.plan.scheduling.scheduler,
            reads_export=self.save.export_is_unchanged(),
        )

    def job(self, ledger: Ledger, attempt: Attempt, hardware: ClusterSettings) -> Job:
        save = self.save
        model, commit = pretrained_name(save.place, ledger)
        path = save.export if attempt.reads_export else None
        return build_job(
            self.plan.benchmark,
            Revision(model, commit, save.step, self._model_facts(ledger), path=path),
            name=attempt.name,
            folder=save.job_folder(attempt.name),
            cwd=self.plan.cwd,
            objects=ledger.objects,
            hardware=hardware,
            curve=self._curve_engine(ledger, attempt.benchmarks[self.benchmark].definition),
        )

    def _curve_engine(self, ledger: Ledger, definition: str) -> CurveEngine:
        measure = self.save.context.measures.get(self.benchmark)
        engine = measure.engine if measure and measure.definition == definition else ""
        return CurveEngine(engine, ledger.engines.absolute() / id_of([self.benchmark, definition]))

    def _model_facts(self, ledger: Ledger) -> dict[str, Any]:
        """Jobs are sized by them. The record lacks them if the revision was not published from this disk."""
        if self.save.publication and self.save.publication.model:
            return self.save.publication.model
        store = open_store_of(self.save.place, self.plan.scheduling, ledger)
        try:
            return store.model_facts(self.save.record.revision, self.save.place.version)
        except StoreUnavailable as error:
            raise JobPostponed(f"the size of the model could not be read: {error}.") from None
