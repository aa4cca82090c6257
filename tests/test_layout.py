"""The layout of the package: small folders, one class for each name, and imports that go one way."""

import ast
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

TESTS = Path(__file__).parent
PACKAGE = TESTS.parent / "callbacks" / "onsave"
MAX_MODULES = 20
TESTS_OF_NO_PACKAGE = ("faults", "compatibility", "manual", "stacks", "support")


def modules(root, pattern="*.py"):
    return sorted(path.relative_to(root) for path in root.rglob(pattern))


def parsed(module):
    return ast.parse((PACKAGE / module).read_bytes())


def is_import(statement):
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
        return not statement.orelse and all(map(is_import, statement.body))
    return isinstance(statement, ast.Import | ast.ImportFrom)


def test_no_folder_has_too_many_modules():
    counts = Counter(str(module.parent) for module in modules(PACKAGE))
    assert counts
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_no_public_class_name_is_defined_twice():
    places = defaultdict(list)
    for module in modules(PACKAGE):
        for node in ast.walk(parsed(module)):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(f"{module}:{node.lineno}")
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_no_init_file_holds_logic():
    def holds_logic(tree):
        return not all(map(is_import, tree.body[1:] if ast.get_docstring(tree) else tree.body))

    assert [str(module) for module in modules(PACKAGE, "__init__.py") if holds_logic(parsed(module))] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("onsave", cache_dir=None)
    try:
        TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_each_folder_of_tests_mirrors_a_package():
    """A folder without tests holds the data of the tests above it."""
    with_tests = {module.parent for module in modules(TESTS, "test_*.py")}
    top_level = {Path(module.parts[0]) for module in modules(TESTS) if len(module.parts) > 1}
    folders = [folder for folder in with_tests | top_level if str(folder).partition("/")[0] not in TESTS_OF_NO_PACKAGE]
    assert sorted(str(folder) for folder in folders if not (PACKAGE / folder / "__init__.py").exists()) == []
