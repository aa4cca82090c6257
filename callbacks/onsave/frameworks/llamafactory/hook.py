"""The replacement for LLaMA-Factory's `run_exp`, installed by `_onsave_hook`. LLaMA-Factory has no plugins."""

import sys
from collections.abc import Callable
from typing import Any

from onsave.frameworks.keys import KEYS, uses_onsave


def run_experiment(stock: Callable[..., Any], args: Any = None, callbacks: list[Any] | None = None) -> Any:
    from llamafactory.hparams import read_args

    values = read_args(args)
    if not (isinstance(values, dict) and uses_onsave(values)):
        return stock(args, callbacks)

    from onsave.frameworks.llamafactory.run import LlamaFactoryRun

    run = LlamaFactoryRun(values, sys.argv[1:] if args is None else [])
    return stock({key: value for key, value in values.items() if key not in KEYS}, [*(callbacks or []), run.prepare()])
