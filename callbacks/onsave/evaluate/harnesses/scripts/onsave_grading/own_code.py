"""Decides which sandbox a task's Python file needs. `onsave check` and the job both ask here."""

import re
from pathlib import Path

_RUNS_CODE = re.compile(r"(?<![.\w])(?:exec|eval)\(|\b(?:subprocess|multiprocessing|runpy|os\.system|os\.popen)\b")


def is_cruxeval(file: Path) -> bool:
    return file.parts[-4:] == ("lm_eval", "tasks", "cruxeval", "utils.py")


def needs_no_sandbox(file: Path, harness: Path) -> bool:
    """Only lm-eval's own files that run no code, or run it through `code_eval`, which onsave replaces."""
    if not file.is_relative_to(harness):
        return False
    folders = file.relative_to(harness).parent.parts
    return folders[:1] != ("tasks",) or folders[1:] in [("humaneval",), ("humaneval_infilling",), ("mbpp",)]


def may_start_processes(file: Path) -> bool:
    """A guess, which only decides whether Landlock is tried. If a process is started there, the job fails."""
    source = file.read_text(encoding="utf-8", errors="replace")
    return not (is_cruxeval(file) or ("code_eval" in source and not _RUNS_CODE.search(source)))
