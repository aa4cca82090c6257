"""What a metric's name tells about it."""

import re

_LOWER_IS_BETTER = re.compile(
    r"(?<![a-z])(loss|perplexity|ppl|nll|bpb|bits.per.(byte|char)|cross.entropy|error|[wct]er|r?mse|mae|brier|latency)"
    r"(?![a-z])",
    re.IGNORECASE,
)


def is_usually_minimised(metric: str) -> bool:
    """Only the last part of `benchmark/task/metric` counts."""
    return bool(_LOWER_IS_BETTER.search(metric.rpartition("/")[2]))
