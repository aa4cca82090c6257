"""Lets stock trl run onsave's callbacks. `onsave.pth` calls `find_spec` whenever a module of trl is imported.

This wraps two methods of trl. onsave itself is imported only when one of them is called.
"""

import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# For each module of trl: the class, its method, and the function in onsave.trl.hook that replaces the method.
_WRAPPED = {
    "trl.cli.commands.training": ("TrainingCommand", "run", "run_command"),
    "trl.scripts.utils": ("TrlParser", "parse_args_and_config", "parse_arguments"),
}


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    disabled = os.environ.get("ONSAVE_DISABLE_HOOK", "").lower() not in ("", "0", "false", "no", "off")
    if disabled or name not in _WRAPPED:
        return None
    spec = PathFinder.find_spec(name, path)
    if spec and spec.loader:
        _wrap_once_loaded(spec.loader, name)
    return spec


def _wrap_once_loaded(loader: Any, name: str) -> None:
    load = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        load(module)
        if module.__name__ == name:  # the loader of a zip file serves several modules
            _wrap(module, *_WRAPPED[name])

    loader.exec_module = exec_module


def _wrap(module: ModuleType, class_name: str, method: str, replacement: str) -> None:
    owner = getattr(module, class_name, None)
    stock = getattr(owner, method, None)
    if stock is None:
        missing = f"{module.__name__} has no {class_name}.{method}"
        print(f"warning: {missing}, so `trl` will not run onsave's callbacks. Upgrade onsave.", file=sys.stderr)
        return

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from onsave.trl import hook

        return getattr(hook, replacement)(stock, *args, **kwargs)

    setattr(owner, method, wrapper)
