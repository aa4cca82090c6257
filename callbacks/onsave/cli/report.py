import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from onsave.base.errors import BadInput
from onsave.base.files import expanded
from onsave.base.logging import logger
from onsave.cli.options import Out

_STANDARD_OUTPUT = Path("-")


def report(
    out: Out,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every score and gap as CSV.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page with every curve.")] = None,
    by: Annotated[str | None, typer.Option(metavar="BENCHMARK/METRIC", help="The score that picks the best.")] = None,
    mode: Annotated[Literal["max", "min"] | None, typer.Option(help="Whether higher or lower is better.")] = None,
) -> None:
    """Show each step's scores and the best step. A FILE of "-" is standard output."""
    from rich.console import Console

    from onsave.pipeline.collect import read_with_results
    from onsave.report import printable, terminal
    from onsave.report.curves import report_of
    from onsave.report.spreadsheet import as_csv

    csv, html = _target("--csv", csv), _target("--html", html)
    if csv and html and csv.resolve() == html.resolve():
        raise BadInput(f"--csv and --html both name {csv}. Give each its own file.")
    curves = report_of(read_with_results(out), by, mode)
    for message in curves.view.damaged:
        logger.warning(printable(message))
    # The files come first: a pager that is closed early ends the command.
    if csv:
        _write(csv, as_csv(curves))
    if html:
        from onsave.report.page import as_html

        _write(html, as_html(curves, html.resolve().parent))
    if _STANDARD_OUTPUT not in (csv, html):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # an ASCII locale has no "±"
        terminal.show(curves, Console())


def _target(flag: str, path: Path | None) -> Path | None:
    path = path and expanded(path)
    if path and path.is_dir():
        raise BadInput(f"{flag}: {path} is a folder. Give a file, such as {path / f'report.{flag[2:]}'}.")
    return path


def _write(path: Path, text: str) -> None:
    if path == _STANDARD_OUTPUT:
        sys.stdout.buffer.write(text.encode())
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())  # in place, since it may be a link, a pipe or a device
    logger.info(f"wrote {path}")
