"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[Path, typer.Argument(metavar="OUT", help="The run's output_dir.", show_default=False)]
Wait = Annotated[bool, typer.Option("--wait", help="Also wait until the jobs have ended, and collect their scores.")]
