"""Evaluation harnesses. Each runs as a subprocess, in a Python interpreter that may not have onsave installed.

The modules here write a harness's config and read its results. Those in `scripts/` run in its interpreter.
"""

from onsave.benchmarks.harnesses.harness import Harness
from onsave.benchmarks.harnesses.lighteval import Lighteval
from onsave.benchmarks.harnesses.lm_eval import LmEval

HARNESSES: dict[str, Harness] = {"lm-eval": LmEval(), "lighteval": Lighteval()}
