"""Reads YAML as it was typed: scalars stay text, every key keeps its line, and size and depth are bounded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from onsave.base.errors import KeyPath, Problem, Problems
from onsave.base.files import decoded
from onsave.settings.types import canonical

MAX_SIZE = 2**20
MAX_DEPTH = 50
_TOO_DEEP = f"it is nested over {MAX_DEPTH} deep. Check the brackets and aliases."
_NO_BREAK_SPACE = "this line has a no-break space, as text copied from a web page may. Type an ordinary space."
_SLIPS = {  # by how the line begins
    r" *\t": "this line is indented with a tab. YAML needs spaces: replace the tabs.",
    r"[ -]*(?:[\w-]+:)?\xa0": _NO_BREAK_SPACE,
    "```": "this line is a Markdown fence. Remove it.",
}
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}": name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml also accepts a tab after a colon


class Unquoted(str):
    """Text that stood without quotes, which YAML would take for a number or a boolean if it looks like one."""


@dataclass
class Document:
    content: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)  # by canonical key
    problems: list[Problem] = field(default_factory=list)  # those that did not stop the reading


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise _refusal(str(path), None, f"cannot be read: {error.strerror}. Give the path of a YAML file.") from None
    if len(content) > MAX_SIZE:
        raise _refusal(str(path), None, "it is over 1 MiB. Keep data and long templates in files of their own.")
    try:
        text = decoded(content)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise _refusal(str(path), line, f"this is not {error.encoding.upper()} text. Save the file as UTF-8.") from None
    return parse_document(text, str(path))


def parse_document(text: str, name: str) -> Document:
    try:
        return _Reader(text, name).read()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except (yaml.YAMLError, UnicodeError):
        control = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, control.start()) + 1 if control else None
        raise _refusal(name, line, "it holds a control character, which YAML does not allow. Remove it.") from None


def as_text(value: Any) -> Any:
    """With every scalar as ordinary text."""
    return _map_scalars(value, str)


def as_yaml(value: Any) -> Any:
    """With numbers and booleans as a YAML loader would give them."""
    return _map_scalars(value, _resolve)


def place(name: str, line: int | None) -> str:
    return f"{name}, line {line}" if line else name


def _map_scalars(value: Any, convert: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_scalars(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_scalars(item, convert) for item in value]
    return convert(value) if isinstance(value, Unquoted) else value


def _resolve(text: Unquoted) -> Any:
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    if _TAGS.get(tag) not in ("int", "float", "bool"):
        return str(text)
    try:
        return yaml.safe_load(text)
    except ValueError:  # "0x_" and numbers of thousands of digits only look like numbers
        return str(text)


def _refusal(name: str, line: int | None, message: str) -> Problems:
    return Problems([Problem(message, place=place(name, line))])


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> Problems:
    """PyYAML's own message quotes the line, which may hold a token."""
    lines = text.split("\n")
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark and mark.line < len(lines)]
    if "exceeded max" in str(error.problem):  # libyaml reads ahead, and may meet its own limit before we meet ours
        return _refusal(name, marks[0] + 1 if marks else None, _TOO_DEEP)
    for index in [*marks, *(mark - 1 for mark in marks if mark)]:
        for pattern, message in _SLIPS.items():
            if re.match(pattern, lines[index]):
                return _refusal(name, index + 1, message)
    begun = f" {error.context}, begun on line {error.context_mark.line + 1}" if error.context_mark else ""
    remedy = 'Check the indentation, write "key: value" with a space, and put text with special characters in quotes.'
    return _refusal(name, marks[0] + 1 if marks else len(lines), f"this is not YAML: {error.problem}{begun}. {remedy}")


class _Reader:
    """Builds the content from the parser's events, so that a limit is met before the rest is read."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.events: Iterator[Any] = yaml.parse(text, _LOADER)
        self.document = Document()
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # value, size, depth
        self.size = 0  # with aliases expanded
        self.deepest = 0

    def read(self) -> Document:
        for event in self.events:
            if isinstance(event, yaml.NodeEvent) and (content := self.node(event, ())) is not None:
                if self.document.content is not None:
                    raise self.refusal(event, 'a second YAML document begins here. Remove the "---" above.')
                self.document.content = content
        return self.document

    def node(self, event: Any, key: KeyPath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refusal(event, "this alias has no complete anchor above it. Put text with a * in quotes.")
            value, size, depth = self.anchors[event.anchor]
            self.grow(event, size, len(key) + depth)
            return value
        if event.tag not in (None, "!", *_TAGS):
            raise self.refusal(event, "the tag here is not allowed. Remove it, or put text with a ! in quotes.")
        size_before, deepest_before, self.deepest = self.size, self.deepest, 0
        if isinstance(event, yaml.ScalarEvent):
            self.grow(event, len(event.value) or 1, len(key))
            value = self.scalar(event)
        else:
            self.grow(event, 1, len(key) + 1)
            value = self.mapping(key) if isinstance(event, yaml.MappingStartEvent) else self.sequence(key)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.size - size_before, self.deepest - len(key))
        self.deepest = max(self.deepest, deepest_before)
        return value

    def scalar(self, event: Any) -> str | None:
        if re.search("[\0\ud800-\udfff]", event.value):
            raise self.refusal(event, "this text holds an escape that no path or command can carry. Remove it.")
        if _TAGS.get(event.tag) == "str" or (event.style and not event.tag):
            return str(event.value)
        return None if event.value in _NULLS else Unquoted(event.value)

    def sequence(self, key: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            self.document.lines[*key, len(items)] = event.start_mark.line + 1
            items.append(self.node(event, (*key, len(items))))
        return items

    def mapping(self, key: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(name := self.node(event, (*key, "")), str):
                raise self.refusal(event, "a key must be a name. Put text that begins with { or [ in quotes.")
            if name.startswith("\xa0"):  # it looks indented, and would land in the block outside
                raise self.refusal(event, _NO_BREAK_SPACE)
            if name in lines:
                message = f'"{name}" is given twice, first on line {lines[name]}. Keep one.'
                self.document.problems += self.refusal(event, message).problems
            lines[name] = self.document.lines[*key, canonical(name)] = event.start_mark.line + 1
            own[str(name)] = self.node(next(self.events), (*key, canonical(name)))
        merged = own.pop("<<", [])
        for block in merged if isinstance(merged, list) else [merged]:
            if not isinstance(block, dict):
                raise _refusal(self.name, lines["<<"], "<< merges blocks of keys only. Give it one, as in <<: *base.")
            own = block | own
        return own

    def grow(self, event: Any, size: int, depth: int) -> None:
        self.size += size
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self.refusal(event, _TOO_DEEP)
        if self.size > MAX_SIZE:
            raise self.refusal(event, "its aliases expand to over 1 MiB. Use fewer of them.")

    def refusal(self, event: Any, message: str) -> Problems:
        return _refusal(self.name, event.start_mark.line + 1, message)
