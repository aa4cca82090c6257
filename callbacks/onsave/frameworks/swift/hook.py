"""Replacements for two functions of ms-swift, installed by `_onsave_hook`. Without onsave's keys they change nothing.

ms-swift's own `external_plugins` cannot add keys: it loads them after it has parsed its arguments.
"""

import ast
import json
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onsave.frameworks.keys import KEYS, uses_onsave

_LISTS = ("callbacks", "benchmarks")


def parse_arguments(stock: Callable[..., Any], pipeline: Any, given: Any = None) -> Any:
    """Replaces `SwiftPipeline._parse_args`. The `swift` command has turned the YAML into flags by now."""
    if not hasattr(pipeline.args_class, "resume_only_model"):  # the command does not train with a Trainer
        return stock(pipeline, given)
    keys: dict[str, Any] = {}
    if not isinstance(given, pipeline.args_class):
        keys, others = split_flags(sys.argv[1:] if given is None else given)
        if _has_callback("auto_resume", keys.get("callbacks", [])):
            others = ["--add_version", "false", *others]  # a default: a later flag replaces it
        given = others if uses_onsave(keys) else given
    args = stock(pipeline, given)

    from swift.callbacks import callbacks_map  # complete only now that the external plugins are loaded

    listed = keys.get("callbacks") or args.callbacks
    if uses_onsave(keys | {"callbacks": [entry for entry in listed if str(entry) not in callbacks_map]}):
        from onsave.frameworks.swift.run import SwiftRun

        SwiftRun(args, keys | {"callbacks": listed}).prepare()
    return args


def split_flags(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """onsave's keys, and the words for ms-swift. Both get `--callbacks`."""
    found: dict[str, list[str]] = {}
    others, name = [], ""
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if (name := name.replace("-", "_")) in KEYS:
                found[name] = [value] if equals else []
        elif name in KEYS:
            found[name].append(word)
        if name == "callbacks" or name not in KEYS:
            others.append(word)
    return {name: _value_of(name, values) for name, values in found.items()}, others


def _value_of(name: str, words: list[str]) -> Any:
    if name in _LISTS:
        return [_block_or_text(word) for word in words if word != "None"]
    text = " ".join(words) if words else "true"
    return None if text == "None" else _block_or_text(text) if name == "onsave" else text


def _block_or_text(word: str) -> Any:
    """Parse a block, and keep other text. ms-swift writes a block as JSON, or as Python if it is in a list."""
    for parse in (json.loads, ast.literal_eval) if word.startswith("{") else ():
        with suppress(ValueError, SyntaxError):
            return parse(word)
    return word


def _has_callback(callback: str, listed: list[Any]) -> bool:
    names = (name for entry in listed for name in (entry if isinstance(entry, dict) else [entry]))
    return any(str(name).lower().replace("-", "_") == callback for name in names)


def read_config(stock: Callable[..., Any], words: list[str]) -> Any:
    """Replaces `parse_yaml_args` in the `swift` command, which then trains in a child process and waits for it.

    A signal would end the command alone, and a scheduler would then kill the child in the middle of its save.
    """
    result = stock(words)
    if _has_callback("save_on_preemption", split_flags(words)[0].get("callbacks", [])):
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, _terminate_child)
    return result


def _terminate_child(number: int, frame: Any) -> None:
    """Send SIGTERM to the child processes, for either signal: torchrun does not forward SIGUSR1."""
    import psutil

    children = psutil.Process().children()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    if not children:
        sys.exit(128 + number)
