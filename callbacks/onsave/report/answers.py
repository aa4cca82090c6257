"""Single items for a reader: the wrong ones of a step, and those that changed between two steps."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from onsave.ledger.save import Save, parts_of
from onsave.scores.comparison import averaged_items, items_of


@dataclass(frozen=True)
class ShownItem:
    id: str
    input: str
    target: str
    outputs: list[tuple[float, str]]  # for each step: the item's score, and one of its answers


def wrong_items(save: Save, by: str, *, lower_is_better: bool) -> tuple[str, list[str]]:
    """A name for them, and their ids, the worst first. Where answers are not just right or wrong, that is all items."""
    scores, _ = averaged_items(save, by)
    order = np.argsort(-scores.means if lower_is_better else scores.means, kind="stable")
    if scores.is_right_or_wrong:
        order = order[scores.means[order] != (not lower_is_better)]
    return "Wrong" if scores.is_right_or_wrong else "Worst", scores.names(order)


def wrong_item(save: Save, by: str, name: str, length: int, *, lower_is_better: bool) -> ShownItem:
    benchmark, _, metric = by.partition("/")
    items = items_of(save, benchmark)
    answer = items.answer(name, metric, highest=lower_is_better)
    return _shown(name, [(items.scores(metric).of(name), answer)], length)


def changed_item(first: Save, second: Save, by: str, name: str, length: int) -> ShownItem:
    """Of several samples, the pair that shows the change most clearly. `name` is as in a comparison."""
    parts = parts_of(by, first.averages)
    part = max((part for part in parts if len(parts) == 1 or name.startswith(f"{part}/")), key=len)
    item = name.removeprefix(f"{part}/") if len(parts) > 1 else name
    benchmark, _, metric = part.partition("/")
    old, new = items_of(first, benchmark), items_of(second, benchmark)
    before, after = old.scores(metric).of(item), new.scores(metric).of(item)
    answers = old.answer(item, metric, highest=before > after), new.answer(item, metric, highest=after > before)
    return _shown(name, [(before, answers[0]), (after, answers[1])], length)


def _shown(name: str, answers: list[tuple[float, dict[str, Any]]], length: int) -> ShownItem:
    last = answers[-1][1]
    outputs = [(score, _shortened(answer.get("output"), length)) for score, answer in answers]
    return ShownItem(
        _shortened(name, length), _shortened(last.get("input"), length), _shortened(last.get("target"), length), outputs
    )


def _shortened(value: Any, length: int) -> str:
    """Mostly the end is kept. That is where a prompt has its question, and an output its answer."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= length:
        return text
    return f"{text[: length // 4]} [... {len(text) - length:,} characters ...] {text[length // 4 - length :]}"
