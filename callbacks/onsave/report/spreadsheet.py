"""The report as CSV: a row for each score, and one for each gap."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from onsave.report.curves import Benchmark, Report, Slot
from onsave.report.links import log_of, revision_of
from onsave.report.summary import printable

_SCORE = ("step", "benchmark", "metric", "value", "stderr", "best", "state", "reason")
_SOURCE = ("revision", "commit", "location", "log")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # in some locales, the full-width forms too


def as_csv(report: Report) -> str:
    text = io.StringIO()
    # All text is quoted, or a spreadsheet that splits at semicolons could find a formula inside a name.
    writer = csv.DictWriter(text, _SCORE + _SOURCE, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    for entry in report.entries:
        for benchmark in report.benchmarks:
            if slot := benchmark.slots.get(entry.step):
                source = _inert(_source(report, benchmark, slot))
                writer.writerows(source | _inert(row) for row in _outcomes(benchmark, slot))
    return text.getvalue()


def _source(report: Report, benchmark: Benchmark, slot: Slot) -> dict[str, Any]:
    entry = slot.entry
    return {
        "step": entry.step,
        "benchmark": benchmark.name,
        "revision": entry.push.revision,
        "commit": entry.push.commit,
        "location": str(revision_of(report.view, entry) or ""),
        "log": str(log_of(slot) or ""),
    }


def _outcomes(benchmark: Benchmark, slot: Slot) -> Iterator[dict[str, Any]]:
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


def _inert(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_text(value) if isinstance(value, str) else value for name, value in row.items()}


def _as_text(value: str) -> str:
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
