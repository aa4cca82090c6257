"""The report as a table of steps."""

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onsave.base.logging import counted
from onsave.report.curves import Report
from onsave.report.summary import Column, closeness, columns_of, direction, gaps_of, no_best, printable

_COLOURS = {"waiting": "yellow", "failed": "red", "absent": "dim"}
_BEST = "bold green"
_GUTTER = 3
_WIDEST_TITLE = 32
_MOST_STEPS_NAMED = 8

Cells = list[Text]  # a column: its title, then one cell a step. Text, because rich reads markup in a string.


def show(report: Report, console: Console) -> None:
    columns = columns_of(report)
    if columns:
        best = report.ranked.best.step if report.ranked else None
        steps = [Text("step")]
        for entry in report.entries:
            steps.append(Text(f"* {entry.step}", _BEST) if entry.step == best else Text(str(entry.step)))
        for part in _fitted([_cells(report, column) for column in columns], console.width - _width(steps)):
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
            cells.append(Text(curve.text(point), _BEST if point is curve.best else ""))
        else:
            cells.append(Text())
    return cells


def _width(cells: Cells) -> int:
    title = min(_WIDEST_TITLE, max(map(cell_len, cells[0].plain.split("\n"))))
    return max([title, *(cell.cell_len for cell in cells[1:])])


def _fitted(columns: list[Cells], room: int) -> list[list[Cells]]:
    """Split the columns over as many tables as it takes: squeezed into one, their numbers would be cut short."""
    parts: list[list[Cells]] = []
    left = 0
    for cells in columns:
        width = _width(cells) + _GUTTER
        if width > left:
            parts.append([])
            left = room
        parts[-1].append(cells)
        left -= width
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
    for group in gaps_of(report):
        steps = _steps([slot.entry.step for slot in group.slots])
        what = f"{group.benchmark} at {steps}" if group.benchmark else steps
        state = (group.gap.state, _COLOURS[group.gap.kind])
        notes.append(Text.assemble(state, printable(f": {what}: {' '.join(group.gap.reason.split())}")))
    for benchmark in report.benchmarks:
        if hidden := len(benchmark.curves) - len(benchmark.leading):
            note = f"{benchmark.name} has {counted(hidden, 'more metric')}: see --html or --csv, or pick one with --by."
            notes.append(Text(printable(note), "dim"))
    if (curve := report.ranked) is None:
        return [*notes, Text(printable(no_best(report)))]
    why = f" with {curve.name} {curve.text(curve.best)} ({direction(curve)}). {closeness(curve)}"
    return [*notes, Text.assemble((f"* Best: step {curve.best.step}", _BEST), printable(why.rstrip()))]


def _steps(steps: list[int]) -> str:
    if len(steps) > _MOST_STEPS_NAMED:
        return f"{len(steps)} steps from {steps[0]} to {steps[-1]}"
    return f"step{'s' if len(steps) > 1 else ''} {', '.join(map(str, steps))}"
