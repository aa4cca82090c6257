"""Messages for the person watching the run.

They go straight to standard error: training scripts often silence `logging`, and a lost checkpoint must be loud.
"""

import sys

from onsave.base.secrets import redact


def note(message: str) -> None:
    _write("onsave: ", message)


def warning(message: str) -> None:
    _write("warning: ", message)


def error(message: str) -> None:
    _write("error: ", message)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def line(text: str) -> None:
    if bars := getattr(sys.modules.get("tqdm.std"), "tqdm", None):
        bars.write(text, file=sys.stderr)  # above the Trainer's progress bar, not in the middle of it
        sys.stderr.flush()
    else:
        print(text, file=sys.stderr, flush=True)


def _write(label: str, message: str) -> None:
    text = redact(message).replace("\n", "\n" + " " * len(label))
    line(label + text)
