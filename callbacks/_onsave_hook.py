"""Lets stock trl run onsave's callbacks. `onsave.pth` imports this at the start of every interpreter.

It only waits for trl to be imported, and imports onsave no sooner than trl reads a command line.
"""

import os
import sys

# Spelt out here, because importing `typing` would cost more than the whole of this module.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The module of trl: its class, the method that we wrap, and the function in onsave.trainer.recipes.hook that does.
_WRAPPED = {
    "trl.cli.commands.training": ("TrainingCommand", "run", "run_command"),
    "trl.scripts.utils": ("TrlParser", "parse_args_and_config", "parse_arguments"),
}


class _Finder:
    """Finds two of trl's modules as Python would, and wraps a method of each once it is loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _WRAPPED:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            _wrap_once_loaded(spec.loader, name)
        return spec


def _wrap_once_loaded(loader: "Any", name: str) -> None:
    load = loader.exec_module

    def exec_module(module: "Any") -> None:
        load(module)
        if module.__name__ == name:  # a loader may serve several modules
            _wrap(module, *_WRAPPED[name])

    loader.exec_module = exec_module


def _wrap(module: "Any", class_name: str, method: str, ours: str) -> None:
    import functools

    owner = getattr(module, class_name, None)
    stock = getattr(owner, method, None)
    if stock is None:
        missing = f"{module.__name__} has no {class_name}.{method}"
        print(f"warning: {missing}, so onsave's recipe keys will not work. Upgrade onsave.", file=sys.stderr)
        return

    @functools.wraps(stock)
    def wrapper(*args: "Any", **kwargs: "Any") -> "Any":
        from onsave.trainer.recipes import hook

        return getattr(hook, ours)(stock, *args, **kwargs)

    setattr(owner, method, wrapper)


if os.environ.get("ONSAVE_DISABLE_HOOK", "").lower() in ("", "0", "false", "no", "off"):
    sys.meta_path.insert(0, _Finder())
