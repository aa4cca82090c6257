"""Reads a YAML file. Scalars stay text, the line of every key is kept, and size and depth are limited."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from onsave.base.errors import KeyPath, Problem, Problems
from onsave.settings.scalars import Unquoted
from onsave.settings.types import canonical

MAX_SIZE = 2**20
MAX_DEPTH = 50

_TOO_DEEP = f"it is nested over {MAX_DEPTH} deep. Check the brackets and aliases."
_NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8."
_CONTROL_CHARACTER = "it holds a control character, which YAML does not allow. Remove it, and save the file as UTF-8."
_NO_BREAK_SPACE = "this line has a no-break space, as text copied from a web page may. Type an ordinary space."
_COMMON_MISTAKES = {  # a pattern for the start of the line, and its message
    r" *\t": "this line is indented with a tab. YAML needs spaces: replace the tabs.",
    r"[ -]*(?:[\w-]+:)?\xa0": _NO_BREAK_SPACE,
    "```": "this line is a Markdown fence. Remove it.",
}
_NULLS = ("", "~", "null", "Null", "NULL")
_ALLOWED_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")]
_TEXT_TAG = "tag:yaml.org,2002:str"
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml also accepts a tab after a colon


@dataclass
class Document:
    content: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)  # by canonical key
    problems: list[Problem] = field(default_factory=list)  # mistakes that still let the rest of the file be read


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise _error(str(path), None, f"cannot be read: {error.strerror}. Give the path of a YAML file.") from None
    if len(source) > MAX_SIZE:
        raise _error(str(path), None, "it is over 1 MiB. Keep data and long templates in files of their own.")
    return parse_document(source, str(path))


def parse_document(source: bytes, name: str) -> Document:
    """`name` is the file or flag that errors refer to."""
    try:
        try:
            return _Builder(name).build(source)
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(error, source, name) from None  # decodes the whole source, which can fail too
    except _InvalidNode as error:
        raise _error(name, error.line, error.message) from None
    except yaml.reader.ReaderError as error:
        message = _CONTROL_CHARACTER if "characters are not allowed" in error.reason else _NOT_UTF8
        raise _error(name, source.count(b"\n", 0, error.position) + 1, message) from None
    except UnicodeError:  # from a tag with a wrong %-escape
        raise _error(name, None, _CONTROL_CHARACTER) from None


def place(name: str, line: int | None) -> str:
    return f"{name}, line {line}" if line else name


def _error(name: str, line: int | None, message: str) -> Problems:
    return Problems([Problem(message, place=place(name, line))])


def _syntax_error(error: yaml.MarkedYAMLError, source: bytes, name: str) -> Problems:
    """Replaces PyYAML's message, which quotes the line and so could show a token."""
    lines = re.split(r"\r\n?|\n", yaml.reader.Reader(source).buffer)
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark and mark.line < len(lines)]
    if "exceeded max" in str(error.problem):  # libyaml reads ahead, so it can reach its own depth limit first
        return _error(name, marks[0] + 1 if marks else None, _TOO_DEEP)
    for index in [*marks, *(mark - 1 for mark in marks if mark)]:
        for pattern, message in _COMMON_MISTAKES.items():
            if re.match(pattern, lines[index]):
                return _error(name, index + 1, message)
    context = f" {error.context}, begun on line {error.context_mark.line + 1}" if error.context_mark else ""
    advice = 'Check the indentation, write "key: value" with a space, and put text with special characters in quotes.'
    return _error(name, marks[0] + 1 if marks else len(lines), f"this is not YAML: {error.problem}{context}. {advice}")


def _line(node_or_event: Any) -> int:
    return node_or_event.start_mark.line + 1


class _InvalidNode(Exception):
    """Valid YAML that onsave does not accept."""

    def __init__(self, node_or_event: Any, message: str) -> None:
        self.line, self.message = _line(node_or_event), message


class _AliasNode(yaml.Node):
    """Keeps the line of an alias, which PyYAML drops. Its `value` is the node that the alias refers to."""


class _CheckingComposer(yaml.composer.Composer):
    """Checks each node while it is composed, so that reading stops as soon as a limit is passed."""

    def __init__(self, source: bytes) -> None:
        _SafeLoader.__init__(self, source)
        yaml.composer.Composer.__init__(self)
        self.size = 0  # of everything so far, with aliases expanded
        self.depth = 0  # of the node that is being composed
        self.deepest = 0  # the greatest depth inside that node
        self.anchored: dict[str, tuple[yaml.Node, int, int]] = {}  # by anchor: the finished node, its size and height

    def resolve(self, kind: type, value: Any, implicit: Any) -> str | None:
        """The tag of a node that has none. An unquoted scalar gets no tag, because its type is decided later."""
        return _TEXT_TAG if kind is yaml.ScalarNode and not implicit[0] else None

    def compose_node(self: Any, parent: Any, index: Any) -> yaml.Node:
        event = self.peek_event()
        node = self._alias(self.get_event()) if isinstance(event, yaml.AliasEvent) else self._node(event, parent, index)
        if isinstance(parent, yaml.MappingNode) and index is None:
            _check_key(node)
        return node

    def _alias(self, event: Any) -> yaml.Node:
        if event.anchor not in self.anchored:
            raise _InvalidNode(event, "this alias has no complete anchor above it. Put text with a * in quotes.")
        node, size, height = self.anchored[event.anchor]
        self._count(event, size, height)
        return _AliasNode(node.tag, node, event.start_mark, event.end_mark)

    def _node(self, event: Any, parent: Any, index: Any) -> Any:
        if event.tag not in (None, "!", *_ALLOWED_TAGS):
            raise _InvalidNode(event, "the tag here is not allowed. Remove it, or put text with a ! in quotes.")
        size_before, deepest_before, self.deepest = self.size, self.deepest, 0
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, len(event.value) or 1, 0)
            if re.search("[\0\ud800-\udfff]", event.value):
                raise _InvalidNode(event, "this text holds an escape that no path or command can carry. Remove it.")
        else:
            self._count(event, 1, 1)
        self.anchors.pop(event.anchor, None)  # YAML allows an anchor's name to be used again; PyYAML does not
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if event.anchor:
            self.anchored[event.anchor] = (node, self.size - size_before, self.deepest - self.depth)
        self.deepest = max(self.deepest, deepest_before)
        return node

    def _count(self, event: Any, size: int, height: int) -> None:
        self.size += size
        self.deepest = max(self.deepest, self.depth + height)
        if self.deepest > MAX_DEPTH:
            raise _InvalidNode(event, _TOO_DEEP)
        if self.size > MAX_SIZE:
            raise _InvalidNode(event, "its aliases expand to over 1 MiB. Use fewer of them.")


class _Loader(_CheckingComposer, _SafeLoader):
    """Our composer on top of PyYAML's parser."""


def _check_key(node: yaml.Node) -> None:
    target = node.value if isinstance(node, _AliasNode) else node
    if not isinstance(target, yaml.ScalarNode) or _scalar(target) is None:
        raise _InvalidNode(node, "a key must be a name. Put text that begins with { or [ in quotes.")
    if target.value.startswith("\xa0"):  # it looks indented, but YAML would put it in the outer block
        raise _InvalidNode(node, _NO_BREAK_SPACE)


def _scalar(node: yaml.ScalarNode) -> str | None:
    if node.tag == _TEXT_TAG:
        return node.value
    return None if node.value in _NULLS else Unquoted(node.value)


class _Builder:
    """Turns nodes into dicts, lists and text, and records the line of each key."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.document = Document()
        self.values: dict[yaml.Node, Any] = {}  # so that an alias reuses the value of its anchor

    def build(self, source: bytes) -> Document:
        for root in yaml.compose_all(source, _Loader):
            if (content := self._value(root, ())) is not None:
                if self.document.content is not None:
                    raise _InvalidNode(root, 'a second YAML document begins here. Remove the "---" above.')
                self.document.content = content
        return self.document

    def _value(self, node: yaml.Node, key: KeyPath) -> Any:
        if isinstance(node, _AliasNode):
            return self._value(node.value, key)
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node)
        if node not in self.values:
            self.values[node] = self._dict(node, key) if isinstance(node, yaml.MappingNode) else self._list(node, key)
        return self.values[node]

    def _list(self, node: yaml.Node, key: KeyPath) -> list[Any]:
        self.document.lines.update({(*key, index): _line(item) for index, item in enumerate(node.value)})
        return [self._value(item, (*key, index)) for index, item in enumerate(node.value)]

    def _dict(self, node: yaml.Node, key: KeyPath) -> dict[str, Any]:
        block: dict[str, Any] = {}
        name_nodes: dict[str, yaml.Node] = {}
        for name_node, value_node in node.value:
            name = str(self._value(name_node, key))
            if name in name_nodes:
                message = f'"{name}" is given twice, first on line {_line(name_nodes[name])}. Keep one.'
                self.document.problems.append(Problem(message, place=place(self.name, _line(name_node))))
            name_nodes[name] = name_node
            self.document.lines[*key, canonical(name)] = _line(name_node)
            block[name] = self._value(value_node, (*key, canonical(name)))
        merged = block.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise _InvalidNode(name_nodes["<<"], "<< merges blocks of keys only. Give it one, as in <<: *base.")
            block = base | block
        return block
