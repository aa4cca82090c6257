"""Questions for the interpreter that a harness is installed in."""

import json
import subprocess
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput

_FIND = """
import importlib.util, json, sys
specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}
print(json.dumps({name: spec.origin for name, spec in specs.items() if spec and spec.origin}))
"""
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


def installed_in(python: str, *modules: str) -> dict[str, Path]:
    """The folders of those modules that the interpreter has. None is imported."""
    return {name: Path(file).parent for name, file in _ask(python, _FIND, *modules).items()}


def gpus_seen_by(python: str) -> int:
    return _ask(python, _COUNT_GPUS)


def _ask(python: str, code: str, *arguments: str) -> Any:
    try:
        answer = subprocess.run([python, "-B", "-c", code, *arguments], capture_output=True, stdin=subprocess.DEVNULL)
        return json.loads(answer.stdout.splitlines()[-1])
    except OSError as error:
        reason = str(error.strerror)
    except (ValueError, IndexError):
        reason = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it is not Python"
    raise BadInput(f"the interpreter {python} does not run: {reason}. Give the path of an environment's bin/python.")
