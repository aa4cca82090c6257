"""Opt-in: the score table in the store's front page, and the branch that points at the best step."""

import math
import time

from onsave.ledger.ledger import Ledger, id_of
from onsave.ledger.view import RunView
from onsave.pipeline.cards import score_table, with_table
from onsave.pipeline.publish import Publisher
from onsave.pipeline.retention import best_revision
from onsave.settings.run import Settings
from onsave.stores.store import Store

_NOTE = "showcase"  # what the store was last told, so that finished work costs no call
_SECONDS_BETWEEN_CARDS = 300  # the Hub limits commits by the hour, and checkpoints come first


class Showcase:
    def __init__(self, ledger: Ledger, settings: Settings, store: Store, publisher: Publisher) -> None:
        self._ledger = ledger
        self._settings = settings
        self._store = store
        self._publisher = publisher
        self._card_written = -math.inf

    def update(self, view: RunView, last_pass: bool) -> None:
        if self._settings.best_branch:
            self._point_at_best(view)
        if self._settings.score_card and (last_pass or time.monotonic() - self._card_written > _SECONDS_BETWEEN_CARDS):
            self._write_card(view)

    def _point_at_best(self, view: RunView) -> None:
        best, told = best_revision(view, self._settings), self._ledger.read_note(_NOTE)
        if best and best.push.commit and best.push.commit != told.get("best"):
            branch = f"{self._settings.prefix}-best"
            self._publisher.claim(branch)
            self._store.point(branch, best.save.revision, best.push.commit)
            self._ledger.write_note(_NOTE, told | {"best": best.push.commit})

    def _write_card(self, view: RunView) -> None:
        table, told = score_table(view), self._ledger.read_note(_NOTE)
        if table and (digest := id_of({"table": table})) != told.get("card"):
            self._store.edit_card(lambda card: with_table(card, self._settings.prefix, table))
            self._ledger.write_note(_NOTE, told | {"card": digest})
            self._card_written = time.monotonic()
