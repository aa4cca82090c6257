from typing import Annotated

import typer

from onsave.base.errors import BadInput
from onsave.base.logging import logging_to
from onsave.cli.options import Out
from onsave.ledger.ledger import Ledger


def prune(out: Out, yes: Annotated[bool, typer.Option("--yes", help="Delete what is listed.")] = False) -> None:
    """Show, or apply, the run's keep and keep_revisions policies."""
    from onsave.ledger.lease import lane_lease
    from onsave.pipeline import retention
    from onsave.pipeline.collect import read_with_results
    from onsave.pipeline.publish import PublishLane
    from onsave.settings.parse import stored_settings
    from onsave.stores.registry import open_store

    ledger, view = Ledger(out), read_with_results(out)
    settings = stored_settings(view.run.settings)
    if not settings.keep and not settings.keep_revisions:
        raise BadInput(f"the run in {out} has no policy. Set keep or keep_revisions in the recipe's onsave block.")
    folders = retention.surplus_checkpoints(ledger.output_dir, settings.keep, view) if settings.keep else []
    store = open_store(settings, ledger)
    revisions = retention.surplus_revisions(view, settings, store)
    with logging_to(ledger.worker_log):
        if yes and settings.keep:
            retention.prune_checkpoints(ledger.output_dir, settings.keep, view)
        if yes and revisions:
            store.set_timeouts()
            with lane_lease(ledger.root, PublishLane.name):
                retention.prune_revisions(ledger, view, settings, store)
    for name in (*map(str, folders), *(f"revision {entry.save.revision}" for entry in revisions)):
        print("deleted" if yes else "would delete", name)
    if not folders and not revisions:
        print("The policy keeps everything that is there.")
    elif not yes:
        print("Nothing was deleted. Add --yes to do it.")
