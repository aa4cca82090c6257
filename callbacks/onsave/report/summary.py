"""What the terminal and the page both say about a report."""

from dataclasses import dataclass, field

from onsave.base.logging import counted
from onsave.ledger.view import Entry
from onsave.report.curves import Benchmark, Curve, Gap, Report, Slot, checkpoint_gap


@dataclass(frozen=True)
class Column:
    """A column of the table of steps. A benchmark with no score yet has one too, for its gaps."""

    benchmark: Benchmark
    curve: Curve | None

    def gap_at(self, step: int) -> Gap | None:
        if self.curve:
            return self.curve.gap_at(step)
        return self.benchmark.slots[step].gap if step in self.benchmark.slots else None


@dataclass
class GapGroup:
    """The steps that lack scores for one reason."""

    benchmark: str | None  # None where the checkpoint itself is the cause
    gap: Gap
    slots: list[Slot] = field(default_factory=list)


def columns_of(report: Report) -> list[Column]:
    columns = []
    for benchmark in report.benchmarks:
        columns += [Column(benchmark, curve) for curve in benchmark.leading] or [Column(benchmark, None)]
    return columns


def gaps_of(report: Report) -> list[GapGroup]:
    """Failures first. A checkpoint that was not published is named once, and not for each benchmark."""
    found: list[tuple[str | None, Slot]] = [
        (None, Slot(entry, None, checkpoint_gap(entry))) for entry in report.entries if _is_unpublished(entry)
    ]
    for benchmark in report.benchmarks:
        found += [(benchmark.name, slot) for slot in benchmark.slots.values() if not _is_unpublished(slot.entry)]
    groups: dict[tuple[str | None, Gap], GapGroup] = {}
    for name, slot in found:
        if slot.gap:
            groups.setdefault((name, slot.gap), GapGroup(name, slot.gap)).slots.append(slot)
    return sorted(groups.values(), key=lambda group: group.gap.kind != "failed")


def _is_unpublished(entry: Entry) -> bool:
    return entry.state not in ("published", "pruned")


def direction(curve: Curve) -> str:
    return "lower is better" if curve.lower_is_better else "higher is better"


def closeness(curve: Curve) -> str:
    """A caution against reading too much into the best step, where one is called for."""
    if not curve.rivals:
        return ""
    return f"{counted(curve.rivals, 'other step')} {'is' if curve.rivals == 1 else 'are'} within one standard error."


def no_best(report: Report) -> str:
    if report.awaited:
        return f"No step has a score for {report.awaited} yet."
    return "No scores yet." if report.benchmarks else "No benchmark has been run. Add one with: onsave bench"


def printable(text: str) -> str:
    """Spell out what would act instead of showing: terminal escapes, direction overrides, half a surrogate pair."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
