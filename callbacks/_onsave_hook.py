"""Lets stock trl run onsave's callbacks. `onsave.pth` asks this module for each of trl's, as they are imported.

It wraps two methods, and imports onsave no sooner than one of them is called.
"""

import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The module of trl: its class, the method that we wrap, and the function in onsave.trainer.recipes.hook that does.
_WRAPPED = {
    "trl.cli.commands.training": ("TrainingCommand", "run", "run_command"),
    "trl.scripts.utils": ("TrlParser", "parse_args_and_config", "parse_arguments"),
}


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    switched_off = os.environ.get("ONSAVE_DISABLE_HOOK", "").lower() not in ("", "0", "false", "no", "off")
    if switched_off or name not in _WRAPPED:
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


def _wrap(module: ModuleType, class_name: str, method: str, ours: str) -> None:
    owner = getattr(module, class_name, None)
    stock = getattr(owner, method, None)
    if stock is None:
        missing = f"{module.__name__} has no {class_name}.{method}"
        print(f"warning: {missing}, so `trl` will not run onsave's callbacks. Upgrade onsave.", file=sys.stderr)
        return

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from onsave.trainer.recipes import hook

        return getattr(hook, ours)(stock, *args, **kwargs)

    setattr(owner, method, wrapper)
