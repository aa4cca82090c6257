"""Standard errors for lighteval's scores. Its own are far too small for a metric that is no mean."""

import random
from collections.abc import Callable
from math import hypot, isfinite, nan, sqrt
from statistics import stdev
from typing import Any

_SUFFIX = "_stderr"


def standard_error(aggregate: Callable[[list[Any]], Any], values: list[Any]) -> float:
    """For a metric such as F1 or BLEU: its standard deviation over samples of the items, drawn with replacement."""
    if getattr(aggregate, "__name__", "") in ("mean", "fmean"):
        return stdev(floats) / sqrt(len(floats)) if all(map(isfinite, floats := list(map(float, values)))) else nan
    generator, draws = random.Random(0), min(1000, max(200, 10**6 // len(values)))  # 200 draws are within 5%
    scores = [float(aggregate(generator.choices(values, k=len(values)))) for _ in range(draws)]
    scores = list(filter(isfinite, scores))
    return stdev(scores) if len(scores) > 1 else nan


def mend_groups(rows: dict[str, dict[str, float]]) -> None:
    """A group's score is the mean of its tasks'. lighteval gives it their mean error, which is too large."""
    for group in [name for name in rows if ":_average|" in name]:
        prefix, _, few_shots = group.partition(":_average|")
        members = [
            row
            for name, row in rows.items()
            if name != group and name.partition("|")[0].partition(":")[0] == prefix and name.endswith(f"|{few_shots}")
        ]
        for metric in [metric for metric in rows[group] if metric.endswith(_SUFFIX)]:
            rows[group][metric] = hypot(*(row.get(metric, nan) for row in members)) / len(members)
