"""The report as a table of steps."""

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onsave.base.logging import counted
from onsave.report import printable
from onsave.report.curves import Column, Report

_COLOURS = {"waiting": "yellow", "failed": "red", "absent": "dim"}
_BEST_STYLE = "bold green"
_COLUMN_GAP = 3
_MAX_TITLE_WIDTH = 32
_MAX_STEPS_LISTED = 8

Cells = list[Text]  # a column: its title, then a cell for each step. Not str, in which rich would parse markup.


def show(report: Report, console: Console) -> None:
    columns = report.columns
    if columns:
        best = report.ranking_curve.best.step if report.ranking_curve else None
        steps = [Text("step")]
        for entry in report.entries:
            steps.append(Text(f"* {entry.step}", _BEST_STYLE) if entry.step == best else Text(str(entry.step)))
        for part in _split_to_fit([_cells(report, column) for column in columns], console.width - _width(steps)):
            console.print(_table([steps, *part]))
            console.print()
    for line in _notes(report):
        console.print(line, soft_wrap=True)


def _cells(report: Report, column: Column) -> Cells:
    curve = column.curve
    cells = [Text(f"{printable(column.benchmark.name)}\n{printable(curve.metric) if curve else ''}")]
    for entry in report.entries:
        if gap := column.gap_at(entry.step):
            cells.append(Text(gap.state, _COLOURS[gap.kind]))
        elif curve and (point := curve.points.get(entry.step)):
            cells.append(Text(curve.text(point), _BEST_STYLE if point is curve.best else ""))
        else:
            cells.append(Text())
    return cells


def _width(cells: Cells) -> int:
    title = min(_MAX_TITLE_WIDTH, max(map(cell_len, cells[0].plain.split("\n"))))
    return max([title, *(cell.cell_len for cell in cells[1:])])


def _split_to_fit(columns: list[Cells], max_width: int) -> list[list[Cells]]:
    """Split the columns into tables that fit the width. In one wide table, rich would truncate the numbers."""
    parts: list[list[Cells]] = []
    remaining = 0
    for cells in columns:
        width = _width(cells) + _COLUMN_GAP
        if width > remaining:
            parts.append([])
            remaining = max_width
        parts[-1].append(cells)
        remaining -= width
    return parts


def _table(columns: list[Cells]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for cells in columns:
        table.add_column(cells[0], justify="right", width=_width(cells), overflow="fold")
    for row in zip(*(cells[1:] for cells in columns), strict=True):
        table.add_row(*row)
    return table


def _notes(report: Report) -> list[Text]:
    notes = []
    for group in report.gap_groups:
        steps = _describe_steps([slot.entry.step for slot in group.slots])
        what = f"{group.benchmark} at {steps}" if group.benchmark else steps
        state = (group.gap.state, _COLOURS[group.gap.kind])
        notes.append(Text.assemble(state, printable(f": {what}: {' '.join(group.gap.reason.split())}")))
    if report.abandoned_note:
        notes.append(Text(report.abandoned_note, "dim"))
    for benchmark in report.benchmarks:
        if hidden := len(benchmark.curves) - len(benchmark.main_curves):
            note = f"{benchmark.name} has {counted(hidden, 'more metric')}: see --html or --csv, or pick one with --by."
            notes.append(Text(printable(note), "dim"))
    if (curve := report.ranking_curve) is None:
        return [*notes, Text(printable(report.why_no_best))]
    details = f" with {curve.name} {curve.text(curve.best)} ({curve.direction}). {curve.near_best_note}"
    return [*notes, Text.assemble((f"* Best: step {curve.best.step}", _BEST_STYLE), printable(details.rstrip()))]


def _describe_steps(steps: list[int]) -> str:
    if len(steps) > _MAX_STEPS_LISTED:
        return f"{len(steps)} steps from {steps[0]} to {steps[-1]}"
    return f"step{'s' if len(steps) > 1 else ''} {', '.join(map(str, steps))}"
