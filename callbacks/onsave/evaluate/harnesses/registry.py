"""The harnesses, by the names that recipes use."""

from onsave.evaluate.harnesses.harness import Harness
from onsave.evaluate.harnesses.lighteval import Lighteval
from onsave.evaluate.harnesses.lm_eval import LmEval

HARNESSES: dict[str, Harness] = {"lm-eval": LmEval(), "lighteval": Lighteval()}
