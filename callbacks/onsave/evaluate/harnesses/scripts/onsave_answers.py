"""What the scripts of both harnesses share: their start and end, which part of an answer is graded, and its record.

The files in this folder run in the harness's interpreter, so they must not import onsave. Their names have a prefix,
because the user's task files share `sys.path` with them.
"""

import json
import math
import os
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import yaml

THINK_START, THINK_END = "<think>", "</think>"
SEED = 1234


class ReasonedAnswer(str):
    """The graded part of an answer that had reasoning."""

    whole = ""  # what the model wrote


def read_input() -> tuple[Path, dict[str, Any], dict[str, Any]]:
    """The output folder, which is the script's argument, and in it the harness's config and onsave's options."""
    sys.path.insert(1, str(Path.cwd()))  # as under `python -m`, so that task files can import the project's modules
    folder = Path(sys.argv[1])
    config, options = (folder / "config.yaml").read_bytes(), (folder / "onsave.json").read_bytes()
    return folder, yaml.safe_load(config), json.loads(options)


def close_process_group() -> None:
    """The harnesses leave it open. Its threads can then abort a rank at exit, which fails a finished job."""
    distributed = sys.modules.get("torch.distributed")  # with a server as its model, lm-eval needs no torch
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()


def seed_of(sample: int, rank: int, ranks: int) -> int:
    """Copies of the model that shared a seed would make the same random choices for different items."""
    return SEED + sample * ranks + rank


def opens_reasoning(prompt: str, text: str) -> bool:
    """A chat template may open the tag, so that the model writes only its end."""
    return text.lstrip().startswith(THINK_START) or prompt.rstrip().endswith(THINK_START)


def has_reasoning(prompt: str, text: str, end: str = THINK_END) -> bool:
    return end in text or opens_reasoning(prompt, text)


def final_answer(prompt: str, text: str, stop: Sequence[str] = (), end: str = THINK_END) -> str:
    """The text after the reasoning and before the first stop string. Reasoning that never ends is not an answer."""
    before, found, after = text.partition(end)
    if not has_reasoning(prompt, text, end):
        return _up_to_stop(text, stop)
    is_first = opens_reasoning(prompt, text) or (found and _up_to_stop(before, stop) == before)
    # First the stop strings, because the model may go on to reason about a question of its own.
    graded = _up_to_stop(after.lstrip() if is_first else text, stop)
    answer = ReasonedAnswer(graded.rpartition(end)[2].lstrip() if end in graded else graded)
    answer.whole = text
    return answer


def may_have_stopped_too_early(prompt: str, text: str, stop: Sequence[str], end: str = THINK_END) -> bool:
    """Stop strings are meant for the answer. If one came before it began, ask again without them."""
    return bool(stop) and has_reasoning(prompt, text, end) and not final_answer(prompt, text, stop, end)


def output_of(answers: Sequence[Any]) -> Any:
    """What the model wrote, with its reasoning. A list, if the task asks for several answers and grades them as one."""
    texts = [answer.whole if isinstance(answer, ReasonedAnswer) else answer for answer in answers]
    return texts[0] if len(texts) == 1 else texts


def likeliest(choices: Sequence[Any], loglikelihoods: Sequence[float]) -> dict[str, Any]:
    """The keys of an answer for which the model wrote nothing."""
    numbers = [float(number) for number in loglikelihoods[: len(choices)]]
    output = choices[numbers.index(max(numbers))] if len(numbers) > 1 else None
    return {"output": output, "loglikelihoods": numbers}


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0


def finite_scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A metric such as BLEU has no number for one answer."""
    return {name: float(value) for name, value in metrics.items() if is_number(value) and math.isfinite(value)}


def write_items(folder: Path, answers: Iterable[dict[str, Any]]) -> None:
    """Each answer also has its `task`, and the harness's own names for its scores. Each rank writes a file."""
    path = folder / f"items-{os.environ.get('RANK', '0')}.jsonl"
    try:
        with path.open("w") as file:
            file.writelines(json.dumps(answer, default=str) + "\n" for answer in answers)
    except Exception:  # it calls the task's code, and must not cost the score
        traceback.print_exc()
        print("warning: the answers could not be recorded. The scores are not affected.", file=sys.stderr)
        path.unlink(missing_ok=True)


def _up_to_stop(text: str, stop: Sequence[str]) -> str:
    for word in filter(None, stop):
        text = text.partition(word)[0]
    return text
