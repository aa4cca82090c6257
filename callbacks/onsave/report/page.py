"""The report as one HTML page that needs no script and no other file."""

import os
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from onsave.report import printable
from onsave.report.chart import Chart
from onsave.report.curves import Report, checkpoint_gap


def as_html(report: Report, folder: Path) -> str:
    """`folder` is where the page will be written. Links to local files are relative to it."""
    view = report.view
    steps = [entry.step for entry in report.entries]
    slots = [slot for benchmark in report.benchmarks for slot in benchmark.slots.values()]
    templates = Environment(
        loader=PackageLoader("onsave.report"),
        autoescape=True,
        finalize=_printable_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        checkpoint_gap=checkpoint_gap,
        chart_of=lambda curve, small: Chart(curve, steps, small=small),
        revisions={entry.step: _href(report.revision_location(entry), folder) for entry in report.entries},
        log_href=lambda slot: _href(slot.log, folder),
    )
    return templates.get_template("page.html").render(
        report=report,
        title=view.run.settings.get("hub_model_id") or view.root.parent.resolve().name,
        checkpoints=Counter(entry.state for entry in report.entries),
        results=Counter(slot.gap.state if slot.gap else "done" for slot in slots),
    )


def _href(target: str | Path | None, page_folder: Path) -> str | None:
    """Local links are relative, so they still work when the run and its page are moved or served together."""
    if isinstance(target, Path):
        return quote(os.fsencode(os.path.relpath(target.resolve(), page_folder.resolve())))
    return target


def _printable_value(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # not a macro's output, which is a subclass of str
