"""The report as CSV: a row for each score, and one for each gap."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from onsave.report import printable
from onsave.report.curves import BenchmarkCurves, Report, Slot

_SCORE_COLUMNS = ("step", "benchmark", "metric", "value", "stderr", "best", "state", "reason")
_SOURCE_COLUMNS = ("revision", "commit", "location", "log")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # in some locales, the full-width forms too


def as_csv(report: Report) -> str:
    text = io.StringIO()
    # Quote all text. Otherwise a spreadsheet that splits at semicolons could find a formula inside a name.
    writer = csv.DictWriter(text, _SCORE_COLUMNS + _SOURCE_COLUMNS, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    for entry in report.entries:
        for benchmark in report.benchmarks:
            if slot := benchmark.slots.get(entry.step):
                shared = _escape_row(_shared_cells(report, benchmark, slot))
                writer.writerows(shared | _escape_row(row) for row in _score_rows(benchmark, slot))
    return text.getvalue()


def _shared_cells(report: Report, benchmark: BenchmarkCurves, slot: Slot) -> dict[str, Any]:
    entry = slot.entry
    return {
        "step": entry.step,
        "benchmark": benchmark.name,
        "revision": entry.push.revision,
        "commit": entry.push.commit,
        "location": str(report.revision_location(entry) or ""),
        "log": str(slot.log or ""),
    }


def _score_rows(benchmark: BenchmarkCurves, slot: Slot) -> Iterator[dict[str, Any]]:
    if slot.gap:
        yield {"state": slot.gap.state, "reason": slot.gap.reason}
        return
    for curve in benchmark.curves:
        if gap := curve.gap_at(slot.entry.step):
            yield {"metric": curve.metric, "state": gap.state, "reason": gap.reason}
        else:
            point = curve.points[slot.entry.step]
            score = {"value": point.value, "stderr": point.stderr, "best": int(point is curve.best)}
            yield {"metric": curve.metric, "state": "done", **score}


def _escape_row(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _escape_cell(value) if isinstance(value, str) else value for name, value in row.items()}


def _escape_cell(value: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the text as a formula."""
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
