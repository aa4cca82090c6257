import typer

from onsave.base.errors import Exit
from onsave.base.logging import logger
from onsave.cli.options import Out
from onsave.migration.folder import open_to_read


def verify(out: Out) -> None:
    """Compare each published revision with its manifest, without downloading weights."""
    from onsave.publish.verify import verify_revisions

    view = (ledger := open_to_read(out)).read()
    ours, mismatches = [save for save in view.saves if save.is_own_revision], 0
    for save, differences in verify_revisions(ledger, ours):
        mismatches += bool(differences)
        for line in differences or ["ok"]:
            print(f"{save.record.revision}: {line}", flush=True)
    print(f"{len(ours) - mismatches} of {len(ours)} revisions match their manifests.")
    for save in view.on_stale_branches:
        print(f"{save.record.revision}: holds a save from before a rollback, and the newer one was skipped")
    for line in view.damaged:
        logger.warning(line)
    if unpublished := view.in_state("pending", "failed"):
        logger.warning(f"not published, and so not checked: steps {', '.join(str(save.step) for save in unpublished)}.")
    if mismatches or view.on_stale_branches or view.damaged or view.in_state("failed"):
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.PENDING if unpublished else Exit.OK)
