"""What the scripts of both harnesses share: their input, and which part of an answer is graded.

The files in this folder run in the harness's interpreter, so they must not import onsave. Their names have a prefix,
because the user's task files share `sys.path` with them.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

THINK_START, THINK_END = "<think>", "</think>"
SEED = 1234


def read_input() -> tuple[Path, dict[str, Any], dict[str, Any]]:
    """The output folder, which is the script's argument, and in it the harness's config and onsave's options."""
    sys.path.insert(1, str(Path.cwd()))  # as under `python -m`, so that task files can import the project's modules
    folder = Path(sys.argv[1])
    config, options = (folder / "config.yaml").read_bytes(), (folder / "onsave.json").read_bytes()
    return folder, yaml.safe_load(config), json.loads(options)


def opens_reasoning(prompt: str, text: str) -> bool:
    """A chat template may open the tag, so that the model writes only its end."""
    return text.lstrip().startswith(THINK_START) or prompt.rstrip().endswith(THINK_START)


def has_reasoning(prompt: str, text: str, end: str = THINK_END) -> bool:
    return end in text or opens_reasoning(prompt, text)


def final_answer(prompt: str, text: str, stop: Sequence[str] = (), end: str = THINK_END) -> str:
    """The text after the reasoning and before the first stop string. Reasoning that never ends is not an answer."""
    before, found, after = text.partition(end)
    if opens_reasoning(prompt, text) or (found and _up_to_stop(before, stop) == before):
        text = after.lstrip()
    text = _up_to_stop(text, stop)  # first, because the model may go on to reason about a question of its own
    return text.rpartition(end)[2].lstrip() if end in text else text


def may_have_stopped_too_early(prompt: str, text: str, stop: Sequence[str], end: str = THINK_END) -> bool:
    """Stop strings are meant for the answer. If one came before it began, ask again without them."""
    return bool(stop) and has_reasoning(prompt, text, end) and not final_answer(prompt, text, stop, end)


def _up_to_stop(text: str, stop: Sequence[str]) -> str:
    for word in filter(None, stop):
        text = text.partition(word)[0]
    return text
