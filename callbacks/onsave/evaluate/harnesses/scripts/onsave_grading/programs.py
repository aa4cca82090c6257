"""Tests model-written programs in the sandbox, by the rules of LiveCodeBench and of HumanEval."""

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation
from math import comb
from statistics import fmean
from typing import Any

from .sandbox import Sandbox, SandboxLimits, in_parallel

_SECONDS_FOR_A_TEST = 6  # as in LiveCodeBench
_BLOCK = re.compile(r"```[ \t]*(\S*)[^\n]*\n(.*?)```[ \t]*$", re.DOTALL | re.MULTILINE)
_CALL = """
def _call(name):
    import builtins, json, os, sys
    arguments = [json.loads(line) for line in sys.stdin.read().strip().split("\\n")]
    names = builtins.globals()
    function = builtins.getattr(names["Solution"](), name) if "Solution" in names else names[name]
    result = json.dumps(function(*arguments), default=lambda value: value.tolist())
    sys.stdout.flush()
    os.write(1, b"\\n" + result.encode())
_call({!r})
"""


def program_in(answer: str, function: str | None = None) -> str:
    """The last block of code. A later block that shows the output, or a call of `function`, is passed over."""
    blocks = _BLOCK.findall(answer)
    blocks = [block for block in blocks if block[0].lower().startswith("py")] or blocks
    blocks = [block for block in blocks if function and f"def {function}" in block[1]] or blocks
    return textwrap.dedent(blocks[-1][1]) if blocks else ""


def passes_tests(program: str, tests: Iterable[tuple[str, str]], function: str | None, prelude: str = "") -> bool:
    """Each test is an input and its output: text, or JSON for a `function`. The outputs never enter the sandbox."""
    if not program.strip():
        return False
    with Sandbox(SandboxLimits(_SECONDS_FOR_A_TEST), prelude) as sandbox:
        for given, expected in tests:
            if function:
                run = sandbox.run(program, _CALL.format(function), stdin=given, module="solution")
                is_right = run.finished and _is_same_value(run.output.rpartition("\n")[2], expected)
            else:
                run = sandbox.run(program, stdin=given)
                is_right = _is_same_text(run.output, expected)
            if run.error or not is_right:
                return False
    return True


def _is_same_value(output: str, expected: str) -> bool:
    value = json.loads(expected)
    try:
        return bool(json.loads(output) == value)
    except ValueError:
        return False


def _is_same_text(output: str, expected: str) -> bool:
    lines, expected_lines = ([line.strip() for line in text.strip().split("\n")] for text in (output, expected))
    return len(lines) == len(expected_lines) and all(map(_is_same_line, lines, expected_lines))


def _is_same_line(line: str, expected: str) -> bool:
    try:
        return line == expected or list(map(Decimal, line.split())) == list(map(Decimal, expected.split()))
    except InvalidOperation:
        return False


def passes_assertions(program: str, timeout: float = 3) -> bool:
    """Whether a program that ends with its own tests comes to its end."""
    with Sandbox(SandboxLimits(int(timeout) + 1)) as sandbox:  # a second more, because its imports count too
        run = sandbox.run(program, module="solution")
    return run.finished and not run.error


class CodeEval:
    """Takes the place of the Hub's metric `code_eval`, which must be downloaded and has no sandbox."""

    def compute(
        self,
        predictions: list[list[str]],
        references: list[str],
        k: Sequence[int] = (1, 10, 100),
        timeout: float = 3,
        **_: Any,
    ) -> tuple[dict[str, float], dict[int, list[Any]]]:
        passed = [
            in_parallel(lambda program: passes_assertions(program, timeout), [f"{code}\n{tests}" for code in programs])
            for programs, tests in zip(predictions, references, strict=True)
        ]
        scores = {
            f"pass@{tries}": fmean(1 - comb(own.count(False), tries) / comb(len(own), tries) for own in passed)
            for tries in k
            if all(len(own) >= tries for own in passed)
        }
        return scores, {item: [(n, {"passed": one}) for n, one in enumerate(own)] for item, own in enumerate(passed)}
