"""The entry point of a job that runs a Python benchmark."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from onsave.base.errors import OnsaveError
from onsave.base.files import write_text
from onsave.benchmarks.assignment import Assignment
from onsave.benchmarks.importing import import_function
from onsave.benchmarks.objects import load
from onsave.benchmarks.result import numbers_in


def run(assignment: Assignment) -> None:
    reference, resolved = assignment.benchmark.function, assignment.benchmark.resolved
    assert reference and resolved, "jobs are built from resolved entries"
    sys.path[:0] = resolved.import_path
    function = load(resolved.function, assignment.objects) if resolved.function else import_function(reference)
    parameters = {name: load(digest, assignment.objects) for name, digest in resolved.parameters.items()}
    scores = function(assignment.revision, **parameters)
    if assignment.benchmark.launcher == "python" or os.environ.get("RANK", "0") == "0":
        write_text(assignment.result, json.dumps(numbers_in(_plain(scores))))


def _plain(scores: Any) -> Any:
    """NumPy and torch scalars as Python's own numbers."""
    if not isinstance(scores, Mapping):
        return scores
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in scores.items()}


if __name__ == "__main__":
    try:
        run(Assignment.from_env())
    except OnsaveError as error:
        sys.exit(f"error: {error}")
