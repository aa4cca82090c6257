"""Opens an output folder of any format.

A migration first replaces `run.json` with a file that holds all converted records. From then on an earlier release
refuses the folder, and a migration that was killed goes on from that file. The real `run.json` is written last.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onsave.base import versions
from onsave.base.errors import OnsaveError
from onsave.base.files import DamagedFile, UnreadableFile, parse_versioned, write_json
from onsave.base.logging import logger
from onsave.jobs.folder import JobSpec
from onsave.ledger.lease import Lease
from onsave.ledger.ledger import Ledger, write_record
from onsave.ledger.reading import (
    BENCHMARKS,
    MIGRATING,
    RUN_FILE,
    STEPS,
    TRAININGS,
    RecordFiles,
    fields_of,
    kind_of,
    record_from,
    without_collected,
)
from onsave.ledger.records import CurrentBenchmark, RunRecord, TrainingRecord
from onsave.ledger.save import SAVE_FILE
from onsave.ledger.view import RunRecords, StepRecords
from onsave.migration.format_1 import MOVED_MODULES, Converted, convert, names_a_moved_module
from onsave.migration.processes import MIGRATION_LEASE, other_job_folders, require_no_earlier_process

_WAIT_FOR_ANOTHER = 600  # seconds
_KINDS_BY_FOLDER = {TRAININGS: TrainingRecord, BENCHMARKS: CurrentBenchmark}


def open_to_read(output_dir: Path, *, to_rank: bool = False) -> Ledger:
    """For a command that writes no record. Those of an earlier format are converted in memory.

    `to_rank` also reads their answers, which is slow, to find the scores that were measured on other items.
    """
    ledger = Ledger(output_dir)
    if not (ledger.exists() and _is_old(ledger)):
        return ledger
    before = _read_run_file(ledger)
    with suppress(UnreadableFile):
        if (converted := _converted(ledger, to_rank)) and _read_run_file(ledger) == before:
            return Ledger(output_dir, _ConvertedFiles(ledger.root, converted))
    # Another process has begun to migrate the folder meanwhile, or a record cannot be read.
    converted = _converted(ledger, to_rank)
    return Ledger(output_dir, _ConvertedFiles(ledger.root, converted)) if converted else ledger


def migrate(ledger: Ledger) -> None:
    """Call before writing any record. This does nothing if the folder has today's format."""
    if not _is_old(ledger):
        return
    require_no_earlier_process(ledger, lambda: _read_run_file(ledger)[0] == versions.RUN)
    if not (lease := Lease(ledger.root / MIGRATION_LEASE)).acquire(_WAIT_FOR_ANOTHER):
        raise OnsaveError(f"{lease.holder} is converting the records in {ledger.root}. Try again when it has ended.")
    try:
        if converted := _converted(ledger, read_answers=True):
            _store(ledger, converted)
            logger.info(
                f"converted the records in {ledger.root} to format {versions.RUN}. An earlier onsave cannot read them."
            )
    finally:
        lease.release()


def _store(ledger: Ledger, converted: Converted) -> None:
    if converted.unreadable:
        raise OnsaveError(f"the records cannot be converted: {converted.unreadable[0]}. Fix that, and try again.")
    records = {path: fields_of(record) for path, record in converted.records.items()}
    journal = {"run": fields_of(converted.run), "records": records, "replaced": converted.replaced}
    write_json(ledger.root / RUN_FILE, {MIGRATING: journal}, versions.RUN)
    for message in converted.damaged:
        logger.warning(message)
    for path, record in converted.records.items():
        write_record(ledger.root / path, record)
    for folder in other_job_folders(ledger):
        _rename_modules(folder)
    for path in converted.replaced:
        (ledger.root / path).unlink(missing_ok=True)
    (ledger.root / "changed").unlink(missing_ok=True)
    write_record(ledger.root / RUN_FILE, converted.run)


def _rename_modules(folder: Path) -> None:
    """A follow-up or training job reads its command when it starts. So it can keep its place in the queue."""
    if names_a_moved_module(folder):
        spec = JobSpec.load(folder)
        replace(spec, command=[MOVED_MODULES.get(word, word) for word in spec.command]).store(folder)


def _read_run_file(ledger: Ledger) -> tuple[int | None, dict[str, Any]]:
    """Its version and its fields. Whoever reads the run reports a file that is missing or damaged."""
    with suppress(OSError, DamagedFile):
        return parse_versioned((path := ledger.root / RUN_FILE).read_bytes(), str(path), versions.RUN)
    return None, {}


def _is_old(ledger: Ledger) -> bool:
    version, fields = _read_run_file(ledger)
    if version is not None or ledger.exists():
        return version == 1 or MIGRATING in fields
    for path in ledger.steps.glob(f"*/*/{SAVE_FILE}"):  # the user has moved a damaged `run.json` aside
        with suppress(OSError, DamagedFile):
            return parse_versioned(path.read_bytes(), str(path), versions.SAVE)[0] == 1
    return False


def _converted(ledger: Ledger, read_answers: bool) -> Converted | None:
    version, fields = _read_run_file(ledger)
    if journal := fields.get(MIGRATING):
        name = str(ledger.root / RUN_FILE)
        records = {path: record_from(each, _kind_at(path), name) for path, each in journal["records"].items()}
        return Converted(record_from(journal["run"], RunRecord, name), records, journal["replaced"])
    return convert(ledger.root, fields if version else None, read_answers) if _is_old(ledger) else None


def _kind_at(path: str) -> Any:
    return _KINDS_BY_FOLDER.get(path.partition("/")[0]) or kind_of(path.rpartition("/")[2])


class _ConvertedFiles(RecordFiles):
    def __init__(self, root: Path, converted: Converted) -> None:
        super().__init__(root)
        self._converted = converted
        self._steps: dict[int, StepRecords] = {}
        for path, record in converted.records.items():
            if path.startswith(f"{STEPS}/"):
                _, step, save_id, name = path.split("/")
                self._steps.setdefault(int(step), StepRecords()).saves.setdefault(save_id, {})[name] = record

    def run(self) -> RunRecord:
        return self._converted.run

    def whole_run(self, run: RunRecord | None = None) -> RunRecords:
        stored, records = super().whole_run(run), self._converted.records.values()
        return replace(
            stored,
            trainings={each.training_id: each for each in records if isinstance(each, TrainingRecord)},
            benchmarks={each.benchmark: each for each in records if isinstance(each, CurrentBenchmark)}
            | stored.benchmarks,
            damaged=stored.damaged + self._converted.damaged,
        )

    def steps(self) -> set[int]:
        return set(self._steps)

    def step(self, step: int) -> StepRecords:
        saves = self._steps.get(step, StepRecords()).saves
        return StepRecords({save_id: without_collected(records) for save_id, records in saves.items()})
