"""Imports the function that a recipe names. Run as a program, it only checks that it can."""

import importlib.util
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any


def import_function(reference: str) -> Callable[..., Any]:
    """`reference` is `module:function` or `file.py:function`."""
    home, _, name = reference.rpartition(":")
    function = attrgetter(name)(_import_file(Path(home)) if home.endswith(".py") else importlib.import_module(home))
    if not callable(function):
        raise TypeError(f"{name} is not a function")
    return function


def _import_file(file: Path) -> ModuleType:
    sys.path.insert(0, str(file.parent))  # as for a script, so that it finds the modules beside it
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec and spec.loader, "a .py file always has a loader"
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.path[:0] = sys.argv[2:]
    import_function(sys.argv[1])
