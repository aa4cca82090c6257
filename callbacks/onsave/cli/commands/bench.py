"""`onsave bench`."""

from pathlib import Path
from typing import Annotated

import typer

from onsave.base.errors import BadInput
from onsave.cli.options import Benchmarks, Wait
from onsave.scoring.selection import Selection


def bench(
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A run's output_dir, or any folder of checkpoint-N folders.")
    ],
    config: Annotated[
        Path | None, typer.Option(metavar="RECIPE", help="Its benchmarks and policies. Default: the run's own.")
    ] = None,
    step: Annotated[
        list[int] | None,
        typer.Option(min=0, metavar="N", help="Only this step. May be repeated. With --model: its place on the curve."),
    ] = None,
    benchmark: Benchmarks = None,
    force: Annotated[bool, typer.Option("--force", help="Also measure what has a score, or was cancelled.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="REPO|FOLDER", help="Score this model, and keep the records in OUT.")
    ] = None,
    revision: Annotated[
        list[str] | None,
        typer.Option(metavar="REV", help="Its branch, tag or commit, or a pattern such as 'step*'. May be repeated."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the job scripts, and change nothing.")] = False,
    wait: Wait = False,
    watch: Annotated[bool, typer.Option("--watch", help="Also score new checkpoints, until training ends.")] = False,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="S", help="With --watch: end after this many seconds without a new checkpoint."),
    ] = None,
) -> None:
    """Run benchmarks on the checkpoints that lack their scores. The run need not have used onsave."""
    from onsave.cli.bench_origins import Options, bench_external_run, bench_models, bench_own_run, open_folder

    steps = step or []
    for is_wrong, message in [
        (revision and not model, "--revision goes with --model."),
        (model and len(steps) > 1, "with --model, --step is the model's place on the curve. Give it once."),
        (watch and (model or dry_run), "--watch follows a training, so it does not go with --model or --dry-run."),
        (timeout is not None and not watch, "--timeout goes with --watch."),
    ]:
        if is_wrong:
            raise BadInput(message)
    options = Options(Selection(() if model else steps, benchmark or ()), force, dry_run, wait, watch, timeout)
    folder = open_folder(out, config, options, has_model=bool(model))
    if model:
        raise typer.Exit(bench_models(folder, options, model, revision or [], next(iter(steps), None)))
    raise typer.Exit((bench_external_run if folder.view.run.external else bench_own_run)(folder, options))
