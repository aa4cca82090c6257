"""Evaluation harnesses. Each runs as a program of its own, in an interpreter that may not have onsave."""

import os
import sys
from pathlib import Path

from onsave.benchmarks.harnesses.harness import Harness
from onsave.benchmarks.harnesses.lighteval import Lighteval
from onsave.benchmarks.harnesses.lm_eval import LmEval

HARNESSES: dict[str, Harness] = {"lm-eval": LmEval(), "lighteval": Lighteval()}


def interpreter_variable(harness: str) -> str:
    return f"ONSAVE_{HARNESSES[harness].module.upper()}_PYTHON"


def interpreter_for(harness: str) -> str:
    """The interpreter of an entry that names none."""
    beside = Path(f".venv-{harness}/bin/python")
    return os.environ.get(interpreter_variable(harness)) or str(beside if beside.exists() else sys.executable)
