"""Evaluation harnesses. Each runs as a subprocess, in a Python interpreter that may not have onsave installed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput
from onsave.benchmarks.harnesses.harness import Harness
from onsave.benchmarks.harnesses.lighteval import Lighteval
from onsave.benchmarks.harnesses.lm_eval import LmEval

HARNESSES: dict[str, Harness] = {"lm-eval": LmEval(), "lighteval": Lighteval()}

_FIND_MODULES = """
import importlib.util, json, sys
specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}
print(json.dumps({name: spec.origin for name, spec in specs.items() if spec and spec.origin}))
"""
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


def interpreter_variable(harness: str) -> str:
    return f"ONSAVE_{HARNESSES[harness].module.upper()}_PYTHON"


def interpreter_for(harness: str) -> str:
    """The default for an entry's `python` key."""
    in_project = Path(f".venv-{harness}/bin/python")
    return os.environ.get(interpreter_variable(harness)) or str(in_project if in_project.exists() else sys.executable)


def installed_in(python: str, *modules: str) -> dict[str, Path]:
    """The folder of each module that is installed in this interpreter. The modules are not imported."""
    return {name: Path(file).parent for name, file in _run_python(python, _FIND_MODULES, *modules).items()}


def gpus_seen_by(python: str) -> int:
    return _run_python(python, _COUNT_GPUS)


def _run_python(python: str, code: str, *arguments: str) -> Any:
    """Run code in the interpreter, and parse its last line of output as JSON."""
    try:
        process = subprocess.run([python, "-B", "-c", code, *arguments], capture_output=True, stdin=subprocess.DEVNULL)
        return json.loads(process.stdout.splitlines()[-1])
    except OSError as error:
        reason = str(error.strerror)
    except (ValueError, IndexError):
        reason = process.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it is not Python"
    raise BadInput(f"the interpreter {python} does not run: {reason}. Give the path of an environment's bin/python.")
