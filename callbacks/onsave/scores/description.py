"""Completes a result with what its job's folder shows: what was measured, and what each metric is."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onsave.ledger.records import Metric, Result
from onsave.scores.method import read_method
from onsave.scores.result import ITEM_SCORES, WRITTEN_ITEMS


def with_method(result: Result, folder: Path) -> Result:
    method = read_method(folder)
    measure = replace(result.measure, decoding=method.decoding, grader=method.grader, engine=method.engine)
    metrics = {name: Metric(direction=way) for name, way in method.directions.items() if name in result.scores}
    dtype = method.dtype or result.dtype
    return replace(result, measure=measure, metrics=metrics, dtype=dtype, base=method.base, limit=method.limit)


def with_answers(result: Result, folder: Path) -> Result:
    """It stays as it is if the job left no answers that can be read."""
    if not ((folder / ITEM_SCORES).exists() or (folder / WRITTEN_ITEMS).exists()):
        return result
    from onsave.scores.aggregation import find_aggregation  # numpy is slow to import
    from onsave.scores.items import NoItems, read_items

    with suppress(NoItems):
        answers, metrics = read_items(folder), dict(result.metrics)
        items, prompts = answers.digests()
        for name in filter(answers.counts.__contains__, result.scores):
            aggregation = find_aggregation(answers.scores(name), result.scores[name])
            metrics[name] = replace(metrics.get(name, Metric()), aggregation=aggregation, items=answers.counts[name])
        return replace(result, measure=replace(result.measure, items=items, prompts=prompts), metrics=metrics)
    return result
