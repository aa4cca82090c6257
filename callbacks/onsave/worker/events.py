"""The lane that logs a run's new events, and runs the `notify` command for them."""

from collections.abc import Iterator

from onsave.base.errors import unknown
from onsave.base.logging import logger
from onsave.base.ranking import best_first
from onsave.ledger.events import LANE, Event, EventLog, event_at, events_of, finished_events, is_from_repo, scored_event
from onsave.ledger.ledger import Ledger
from onsave.ledger.view import Entry, RunView, mode_of
from onsave.settings.run import Settings
from onsave.worker.notify import Notifier


class EventLane:
    name = LANE
    label = "the work on events"

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger = ledger
        self._notifies = bool(settings.notify)
        self._log = EventLog(ledger)
        self._notifier = Notifier(ledger, settings.notify)
        self._logged: dict[str, object] = {}  # by folder: the records whose events are all in the log
        self._misspelt: set[str] = set()

    def advance(self, view: RunView, last_pass: bool) -> None:
        self._read_log()
        changed = [entry for entry in view.curve if self._logged.get(str(entry.folder)) != _records_of(entry)]
        found = [(event, entry) for entry in changed for event in events_of(entry)]
        old = {event["id"] for event, entry in found if is_from_repo(event, entry)}
        events = self._unlogged([event for event, _ in found])
        scored = [event for event in events if event["event"] == "scored" and event["id"] not in old]
        self._warn_of_missing_parts(scored, view)
        if events := self._unlogged([*events, *self._regressions(scored, view), *finished_events(self._ledger, view)]):
            self._log.append([(event, self._notifies and event["id"] not in old) for event in events])
            self._read_log()
        self._logged |= {str(entry.folder): _records_of(entry) for entry in changed}
        self._notifier.run(view.run.cwd, last_pass)

    def _read_log(self) -> None:
        self._notifier.add([event for event, to_notify in self._log.read_new() if to_notify])

    def _unlogged(self, events: list[Event]) -> list[Event]:
        return [event for event in events if event["id"] not in self._log.ids]

    def _regressions(self, scored: list[Event], view: RunView) -> Iterator[Event]:
        """A step is compared with the best one before it. That one's score may be the one to arrive last."""
        for benchmark in dict.fromkeys(event["benchmark"] for event in scored):
            new_steps = {event["step"] for event in scored if event["benchmark"] == benchmark}
            curve = [entry for entry in view.curve if entry.current_scores(benchmark)]
            curve = [entry for entry in curve if entry.is_trained_here] or curve
            for index in range(1, len(curve)):
                if curve[index].step >= min(new_steps):
                    yield from self._regression(view, curve[index], curve[:index], benchmark, new_steps)

    def _regression(
        self, view: RunView, entry: Entry, earlier: list[Entry], benchmark: str, new_steps: set[int]
    ) -> Iterator[Event]:
        from onsave.scores.comparison import worse_than_best
        from onsave.scores.significance import alpha_among

        names = [f"{benchmark}/{metric}" for metric in entry.current_scores(benchmark)]
        for by in names:
            mode = mode_of(by, view)
            best_step = best_first({other.step: other.score(by) for other in [*earlier, entry]}, mode)[0]
            if best_step == entry.step or not new_steps & {best_step, entry.step}:
                continue
            if found := worse_than_best(entry, earlier, by, mode):
                best, comparison = found
                if comparison.p < alpha_among(len(earlier) + 1) / len(names):  # each metric is one more chance to err
                    yield event_at(
                        entry,
                        "regressed",
                        scored_event(entry, benchmark)["id"],
                        benchmark=benchmark,
                        score=by,
                        value=comparison.second,
                        best=comparison.first,
                        best_step=best.step,
                        p=comparison.p,
                    )
                    return

    def _warn_of_missing_parts(self, scored: list[Event], view: RunView) -> None:
        """A benchmark's metrics are known only from its first result."""
        for name, parts in view.averages.items():
            for part in set(parts) - self._misspelt:
                benchmark, _, metric = part.partition("/")
                results = [event["scores"] for event in scored if event["benchmark"] == benchmark]
                if results and not any(metric in result for result in results):
                    self._misspelt.add(part)
                    logger.warning(
                        f"averages/{name} has no value: {benchmark} gives an {unknown('metric', metric, results[0])}"
                    )


def _records_of(entry: Entry) -> object:
    return entry.save, entry.push, entry.job_records, entry.benchmarks
