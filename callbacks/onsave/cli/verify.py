import typer

from onsave.base.errors import Exit
from onsave.base.logging import logger
from onsave.cli.options import Out
from onsave.ledger.ledger import Ledger


def verify(out: Out) -> None:
    """Compare each published revision with its manifest, without downloading weights."""
    from onsave.publish.verify import verify_revisions

    view = (ledger := Ledger(out)).read()
    ours, mismatches = [entry for entry in view.entries if entry.is_ours], 0
    for entry, differences in verify_revisions(ledger, ours):
        mismatches += bool(differences)
        for line in differences or ["ok"]:
            print(f"{entry.save.revision}: {line}", flush=True)
    print(f"{len(ours) - mismatches} of {len(ours)} revisions match their manifests.")
    for entry in view.on_stale_branches:
        print(f"{entry.save.revision}: holds a save from before a rollback, and the newer one was skipped")
    for line in view.damaged:
        logger.warning(line)
    if unpublished := view.in_state("pending", "failed"):
        logger.warning(
            f"not published, and so not checked: steps {', '.join(str(entry.step) for entry in unpublished)}."
        )
    if mismatches or view.on_stale_branches or view.damaged or view.in_state("failed"):
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.PENDING if unpublished else Exit.OK)
