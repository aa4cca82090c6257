from typing import Annotated

import typer

from onsave.base.errors import BadInput
from onsave.cli.options import Out
from onsave.ledger.ledger import Ledger


def prune(out: Out, yes: Annotated[bool, typer.Option("--yes", help="Delete what is listed.")] = False) -> None:
    """Show, or apply, the run's keep and keep_revisions policies."""
    from onsave.pipeline import retention
    from onsave.pipeline.reconcile import lease
    from onsave.pipeline.snapshot import snapshot
    from onsave.pipeline.uploads import Uploads
    from onsave.settings.parse import stored_settings
    from onsave.stores.open import bound_hub_calls, open_store

    ledger, view = Ledger(out), snapshot(out)
    settings = stored_settings(view.run.settings)
    if not settings.keep and not settings.keep_revisions:
        raise BadInput(f"the run in {out} has no policy. Set keep or keep_revisions in the recipe's onsave block.")
    folders = retention.surplus_checkpoints(ledger.output_dir, settings.keep, view) if settings.keep else []
    revisions = retention.surplus_revisions(view, settings)
    if yes and settings.keep:
        retention.prune_checkpoints(ledger.output_dir, settings.keep, view)
    if yes and revisions:
        bound_hub_calls(settings)
        with lease(ledger, Uploads.name):
            retention.prune_revisions(ledger, view, settings, open_store(settings, ledger))
    for name in (*map(str, folders), *(f"revision {entry.save.revision}" for entry in revisions)):
        print("deleted" if yes else "would delete", name)
    if not folders and not revisions:
        print("The policy keeps everything that is there.")
    elif not yes:
        print("Nothing was deleted. Add --yes to do it.")
