"""Decides whether a task's Python file needs the sandbox as a whole. `onsave check` and the job both ask here."""

import re
from pathlib import Path

_RUNS_CODE = re.compile(r"(?<![.\w])(?:exec|eval)\(|\b(?:subprocess|multiprocessing|runpy|os\.system|os\.popen)\b")


def is_cruxeval(file: Path) -> bool:
    return file.parts[-4:] == ("lm_eval", "tasks", "cruxeval", "utils.py")


def may_run_code_itself(file: Path) -> bool:
    """False if it runs the model's code only through a function that onsave replaces, as HumanEval and MBPP do."""
    source = file.read_text(encoding="utf-8", errors="replace")
    return not (is_cruxeval(file) or ("code_eval" in source and not _RUNS_CODE.search(source)))
