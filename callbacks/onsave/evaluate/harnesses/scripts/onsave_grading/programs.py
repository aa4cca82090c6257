"""Tests model-written programs in the sandbox, by the rules of LiveCodeBench and of HumanEval."""

import ast
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from math import comb
from statistics import fmean
from typing import Any

from .sandbox import Sandbox, SandboxLimits, in_parallel

_SECONDS_FOR_A_TEST = 6  # as in LiveCodeBench
_OPENING = re.compile(r"[ \t]*`{3,}[ \t]*([^\s`]*)[^`]*|(?:(?!```).)*```(py\w*)\s*", re.IGNORECASE)
_CLOSING = re.compile(r"[ \t]*```.*|([^#]*?)`{3,}\s*")
_STATEMENT = re.compile(r"\b(?:def|import) |\b(?:print|input)\(")
_READS_INPUT = r"\binput\b|\bstdin\b|\b(?:open|read)\(0"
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
    blocks = list(_blocks(answer))
    programs = [code for label, code in blocks if label.startswith("py") or (not label and _is_python(code))]
    programs = programs or [code for _, code in blocks]
    needed = rf"def {re.escape(function)}\b" if function else _READS_INPUT
    return ([code for code in programs if re.search(needed, code)] or programs or [""])[-1]


def _blocks(answer: str) -> Iterator[tuple[str, str]]:
    """The label and the text of each closed block."""
    label: str | None = None
    lines: list[str] = []
    for line in re.split(r"\r?\n", answer):
        opening = _OPENING.fullmatch(line)
        new = (opening[1] or opening[2] or "").lower() if opening else None
        if label is None or (new or "").startswith("py"):  # what opened the block before was a fence in prose
            label, lines = new, []
        elif closing := _CLOSING.fullmatch(line):
            last = [closing[1]] if closing[1] else []
            yield label, textwrap.dedent("\n".join([*lines, *last, ""]))
            label = None
        else:
            lines.append(line)


def _is_python(code: str) -> bool:
    """Sample output, such as `7` or `YES`, may be valid Python too."""
    try:
        ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return bool(_STATEMENT.search(code))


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
