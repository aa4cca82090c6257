"""The report as one HTML page that needs no script and no other file."""

from collections import Counter
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from onsave.report import summary
from onsave.report.chart import Chart
from onsave.report.curves import Report, checkpoint_gap
from onsave.report.links import href, log_of, revision_of


def as_html(report: Report, folder: Path) -> str:
    """`folder` is where the page will be: local links start from there."""
    view = report.view
    steps = [entry.step for entry in report.entries]
    slots = [slot for benchmark in report.benchmarks for slot in benchmark.slots.values()]
    templates = Environment(
        loader=PackageLoader("onsave.report"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        summary=summary,
        checkpoint_gap=checkpoint_gap,
        chart_of=lambda curve, small: Chart(curve, steps, small=small),
        revisions={entry.step: href(revision_of(view, entry), folder) for entry in report.entries},
        log_href=lambda slot: href(log_of(slot), folder),
    )
    return templates.get_template("page.html").render(
        report=report,
        title=view.run.settings.get("hub_model_id") or view.root.parent.resolve().name,
        checkpoints=Counter(entry.state for entry in report.entries),
        results=Counter(slot.gap.state if slot.gap else "done" for slot in slots),
    )


def _shown(value: Any) -> Any:
    return summary.printable(value) if type(value) is str else value  # a macro's markup is a subclass, and passes
