"""`onsave-scores/PREFIX.json` on `main`: a run's scores as data, for readers who do not have its output folder.

Anyone who may write to the repo can edit this file, so all of it is validated when it is read.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator

from onsave.base import versions
from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import DamagedFile, UnreadableFile, parse_json
from onsave.base.logging import logger
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import CurrentBenchmark, JobRecord, PushRecord, RunRecord, SaveRecord
from onsave.ledger.view import Entry, RunView, mark_abandoned
from onsave.settings.parse import parse_settings, stored_settings
from onsave.settings.run import Settings
from onsave.stores.registry import open_store
from onsave.stores.store import MAIN, Store, StoreRefused

_FILE = re.compile(r"onsave-scores/\w[\w.+-]*\.json", re.ASCII)
_SETTINGS = ("hub_model_revision", "averages", "best_branch", "keep", "keep_revisions")  # what a report needs


def scores_file(prefix: str) -> str:
    return f"onsave-scores/{prefix}.json"


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it is not printable text")
    return text


_Name = Annotated[str, Field(min_length=1), AfterValidator(_printable)]
_Benchmark = Annotated[str, Field(pattern=r"^[^/]+$"), AfterValidator(_printable)]
_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]*$", max_length=200)]  # may become a folder's name
_Definition = Annotated[str, AfterValidator(_printable)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, strict=True)


class StoredResult(_Stored):
    """One benchmark at one step. The fields are those of `JobRecord`."""

    definition: _Definition
    scores: dict[_Name, float]
    stderr: dict[_Name, float] = {}
    truncated: Annotated[float, Field(ge=0, le=1)] = 0


class StoredStep(_Stored):
    """One save. Most fields are those of `SaveRecord`."""

    step: _Count
    save_id: _Id
    saved_at: float
    commit: _Id
    revision: _Id | None = None  # None if this repo does not hold it, for example after `keep_revisions`
    foreign: bool = False  # given to `onsave bench --model`
    abandoned: bool = False
    last: bool = False
    training: _Count = 0
    ancestors: dict[_Id, _Count] = {}
    tokens: int | None = None
    epoch: float | None = None
    loss: float | None = None
    results: dict[_Benchmark, StoredResult] = {}

    @classmethod
    def of(cls, entry: Entry, store: Store) -> Self:
        # A score stays until the job that measures it again has one. An outdated score is stored too.
        jobs = {
            name: job if job.state == "done" else JobRecord(**job.previous)
            for name, job in entry.job_records.items()
            if job.state == "done" or job.previous
        }
        return cls(
            **{name: getattr(entry.save, name) for name in _SAVE_FIELDS},
            commit=str(entry.push.commit),
            revision=entry.push.revision if entry.is_ours and store.holds(entry.push) else None,
            foreign=entry.push.foreign,
            abandoned=entry.abandoned or entry.superseded,
            results={name: StoredResult.model_validate(job, from_attributes=True) for name, job in jobs.items()},
        )

    def save_record(self, settings: Settings) -> SaveRecord:
        fields = {name: getattr(self, name) for name in _SAVE_FIELDS}
        return SaveRecord(**fields, revision=self.revision or settings.branch(self.step))

    def push_record(self, store: Store, *, is_there: bool) -> PushRecord:
        if self.revision and is_there:
            return store.record_of(self.revision, self.commit)
        return PushRecord(state="pruned", commit=self.commit, foreign=self.foreign)

    def job_records(self) -> dict[str, JobRecord]:
        return {
            name: JobRecord(benchmark=name, state="done", commit=self.commit, **result.model_dump())
            for name, result in self.results.items()
        }


_SAVE_FIELDS = ("step", "save_id", "saved_at", "last", "training", "ancestors", "tokens", "epoch", "loss")


class StoredScores(_Stored):
    run_id: _Id
    settings: dict[str, object]  # the prefix, the averages, and the scores that the run ranks by
    benchmarks: dict[_Benchmark, _Definition]  # the definitions that count
    steps: list[StoredStep]

    @field_validator("settings")
    @classmethod
    def _check_settings(cls, given: dict[str, object]) -> dict[str, object]:
        try:
            settings = stored_settings({key: given[key] for key in _SETTINGS if key in given})
        except UnreadableFile:
            raise ValueError("they are not valid") from None
        for names in (*settings.averages.values(), [str(ranking.by) for ranking in settings.rankings.values()]):
            _printable("".join(names))
        return settings.stored()

    @field_validator("steps")
    @classmethod
    def _one_save_for_each_step(cls, steps: list[StoredStep]) -> list[StoredStep]:
        """Of two saves of one step, the later counts."""
        return list({save.step: save for save in sorted(steps, key=lambda save: (save.step, save.saved_at))}.values())

    @classmethod
    def of(cls, view: RunView, settings: Settings, store: Store) -> Self:
        names = [benchmark.name for benchmark in settings.benchmarks if benchmark.name in view.benchmarks]
        return cls(
            run_id=view.run.run_id,
            settings=settings.stored() | {"hub_model_revision": settings.prefix},
            benchmarks={name: view.benchmarks[name].definition for name in (*names, *view.benchmarks)},
            steps=[StoredStep.of(entry, store) for entry in view.entries if entry.push.commit],
        )

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        try:
            return cls.model_validate(parse_json(content, name, versions.STORED_SCORES))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise DamagedFile(f"{name} is damaged at {place[:100]!r}: {first['msg']}") from None

    def encode(self) -> bytes:
        """One line for each step, so that the repo's history shows what a commit added."""
        head = json.dumps({"format": versions.STORED_SCORES, **self.model_dump(exclude={"steps"})})
        steps = ",\n".join(step.model_dump_json(exclude_defaults=True) for step in self.steps)
        return f'{head.removesuffix("}")}, "steps": [\n{steps}\n]}}\n'.encode()

    def with_earlier(self, earlier: "StoredScores") -> Self:
        """Add what the repo holds of this run and this disk lacks. The run may have been on another disk before."""
        if earlier.run_id != self.run_id:  # this run has taken over the prefix
            return self
        benchmarks = self.benchmarks | earlier.benchmarks | self.benchmarks  # this disk's order, and its definitions
        steps = {step.step: step for step in earlier.steps}
        for new in self.steps:
            steps[new.step] = _merged(new, steps.get(new.step, new), benchmarks)
        return self.model_copy(update={"benchmarks": benchmarks, "steps": [steps[step] for step in sorted(steps)]})

    def view(self, store: Store) -> RunView:
        """The run as its records would show it. None of the view's folders exist."""
        ledger, settings = Ledger(Path(store.location)), stored_settings(self.settings)
        benchmarks = {
            name: CurrentBenchmark(benchmark=name, plan="", definition=definition)
            for name, definition in self.benchmarks.items()
        }
        entries = [
            Entry(
                ledger.folder_of(step.step, step.save_id),
                step.save_record(settings),
                step.push_record(store, is_there=True),
                step.job_records(),
                benchmarks=benchmarks,
            )
            for step in self.steps
        ]
        named = {"benchmarks": [{"name": name} for name in benchmarks], store.key: store.location}
        run = RunRecord(run_id=self.run_id, settings=self.settings | named, cwd="")
        mark_abandoned(view := RunView(ledger.root, run, entries, [], benchmarks))
        for entry, step in zip(entries, self.steps, strict=True):
            entry.abandoned |= step.abandoned  # the save that ended its training may not be published
        return view


def _merged(new: StoredStep, old: StoredStep, current: dict[str, str]) -> StoredStep:
    if new.save_id != old.save_id:
        return max(new, old, key=lambda save: save.saved_at)
    if new.commit != old.commit:  # somebody has committed to the branch, and a score belongs to its commit
        return new if new.results else old
    still_current = {name: result for name, result in old.results.items() if result.definition == current.get(name)}
    current_here = {name: result for name, result in new.results.items() if result.definition == current.get(name)}
    results = old.results | new.results | still_current | current_here
    known = {name: getattr(old, name) for name in ("tokens", "epoch", "loss") if getattr(new, name) is None}
    return new.model_copy(update={"results": results, **known})


def read_scores(store: Store, prefix: str) -> StoredScores | None:
    main, name = store.head(MAIN), scores_file(prefix)
    return _read(store, main.commit, name) if main and name in main.names else None


def views_of_repo(repo: str) -> list[RunView]:
    """Each run whose scores are stored in a Hub repo, in the order of their prefixes."""
    (store := open_store(parse_settings({"hub_model_id": repo}), Ledger(Path(repo)))).set_timeouts()
    try:
        main = store.head(MAIN)
    except StoreRefused:
        main = None
    if main is None:
        raise BadInput(f"the Hub has no repo {repo}, or it is private. For a private one, run `hf auth login` first.")
    views, errors = [], list[OnsaveError]()
    for name in sorted(filter(_FILE.fullmatch, main.names)):
        try:
            views.append(_read(store, main.commit, name).view(store))
        except UnreadableFile as error:
            errors.append(error)
    if not views:
        advice = "A run stores them there if its recipe has `score_card: true` in the `onsave` block."
        raise errors[0] if errors else BadInput(f"the Hub repo {repo} holds no scores. {advice}")
    for problem in errors:
        logger.warning(f"a run is left out: {problem}")
    return views


def _read(store: Store, commit: str, name: str) -> StoredScores:
    return StoredScores.parse(store.read(MAIN, commit, name), f"{name} in {store.location}")
