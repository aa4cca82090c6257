"""What visitors of the repo see: a short card in each revision, and optionally a score table and a best branch."""

import html
import json
import math
import re
import time
from dataclasses import replace
from pathlib import Path

from onsave.base.logging import logger
from onsave.checkpoints.layout import ADAPTER_CONFIG
from onsave.ledger.ledger import Ledger, id_of
from onsave.ledger.records import FrontPageNote, SaveRecord
from onsave.ledger.view import RunView
from onsave.pipeline.ownership import writable_head
from onsave.pipeline.retention import best_revision
from onsave.settings.run import Settings
from onsave.stores.store import Store


def revision_card(folder: Path, save: SaveRecord, run_id: str) -> str:
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    # JSON is valid YAML, and invalid front matter would make the Hub refuse the whole commit.
    front_matter = {"library_name": "peft" if is_adapter else "transformers", "tags": ["onsave"]}
    return (
        "---\n"
        + "".join(f"{key}: {json.dumps(value)}\n" for key, value in front_matter.items())
        + f"---\n\n# {save.revision}\n\n"
        f"The {'adapter' if is_adapter else 'model'} after {save.step:,} steps of the training run `{run_id}`.\n"
        "`onsave.json` lists the size and sha256 of each file.\n"
    )


def score_table(view: RunView) -> str:
    """Markdown, or nothing while there is no score."""
    scored = [entry for entry in view.curve if any(map(entry.current_scores, entry.job_records))]
    columns = sorted(
        {f"{name}/{metric}" for e in scored for name in e.job_records for metric in e.current_scores(name)}
    )
    rows = [["Step", "Revision", *columns], ["---:", "---", *["---:"] * len(columns)]]
    rows[0] = [_escaped(cell) for cell in rows[0]]
    for entry in scored:
        scores = ["" if (score := entry.score(column)) is None else f"{score:.4g}" for column in columns]
        rows.append(
            [str(entry.step), _escaped(entry.push.revision or "") if entry.state == "published" else "", *scores]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) if scored else ""


def with_table(card: str, prefix: str, table: str) -> str:
    """The card with this prefix's table replaced or added. What people wrote around it stays."""
    start, end = f"<!-- onsave scores: {prefix} -->", f"<!-- end of onsave scores: {prefix} -->"
    section = f"{start}\n## Scores of {_escaped(prefix)}\n\n{table}{end}"
    before, started, rest = card.partition(start)
    _, ended, after = rest.partition(end)
    return before + section + after if started and ended else f"{card.rstrip()}\n\n{section}\n".lstrip()


def _escaped(name: str) -> str:
    return re.sub(r"[\\`*\[\]|$~]", lambda match: f"&#{ord(match[0])};", html.escape(name))


_SECONDS_BETWEEN_CARDS = 300  # the Hub limits commits by the hour, and checkpoints come first


class FrontPage:
    """Updates the score table in the store's README (`score_card`) and the best branch (`best_branch`)."""

    def __init__(self, ledger: Ledger, settings: Settings, store: Store) -> None:
        self._ledger = ledger
        self._settings = settings
        self._store = store
        self._card_written = -math.inf

    def update(self, view: RunView, last_pass: bool) -> None:
        if self._settings.best_branch:
            self._point_at_best(view)
        if self._settings.score_card and (last_pass or time.monotonic() - self._card_written > _SECONDS_BETWEEN_CARDS):
            self._write_card(view)

    def _point_at_best(self, view: RunView) -> None:
        best, written = (
            best_revision(view, self._settings, self._store),
            self._ledger.front_page.read() or FrontPageNote(),
        )
        branch = f"{self._settings.prefix}-best"
        if best is None and written.best:  # its step was abandoned, or its benchmark was changed
            if (head := self._store.head(branch)) and head.commit == written.best:
                self._store.delete(branch)
                logger.debug(f"deleted {branch}, because no step has a current score")
            self._ledger.front_page.write(replace(written, best=None))
        elif best and best.push.commit and best.push.commit != written.best:
            writable_head(self._store, branch, self._ledger, self._settings, view.run.run_id)
            self._store.point(branch, best.save.revision, best.push.commit)
            self._ledger.front_page.write(replace(written, best=best.push.commit))
            logger.debug(f"pointed {branch} at step {best.step}")

    def _write_card(self, view: RunView) -> None:
        table, written = score_table(view), self._ledger.front_page.read() or FrontPageNote()
        if not table and written.card:
            table = "There are no current scores yet.\n"
        if table and (digest := id_of({"table": table})) != written.card:
            self._store.edit_card(lambda card: with_table(card, self._settings.prefix, table))
            self._ledger.front_page.write(replace(written, card=digest))
            self._card_written = time.monotonic()
