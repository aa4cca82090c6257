"""Recipes as people type and save them."""

import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onsave.base.errors import Problem, Problems
from onsave.settings.recipe import OUR_KEYS, read_recipe
from onsave.settings.scalars import as_yaml
from tests.support.recipes import run

CLEAN = """\
callbacks: [push_to_hub_revision]
hub_model_revision: "1.10"
overwrite_hub_revision: false
system_prompt: "Réponds en 日本語.\\nMerci\\n"
max_steps: 4
benchmarks:
  - name: mine
    command: [score]
    every: 2
    resources: {time: "2:00:00"}
onsave:
  scheduler: local
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "my recipe.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_recipe(path)

    return read


@pytest.fixture
def error_of(read):
    def error_of(content):
        with pytest.raises(Problems) as error:
            read(content)
        return str(error.value)

    return error_of


def edited(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


FORMS = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "block text with CRLF": edited('"Réponds en 日本語.\\nMerci\\n"', "|\n  Réponds en 日本語.\n  Merci").replace(
        "\n", "\r\n"
    ),
    **{name: ("\ufeff" + CLEAN).encode(name) for name in ("utf-16-le", "utf-16-be")},
    "comments": "# Größe\n" + CLEAN.replace("\n", "  # why: [not\n\n"),
    "document markers": f"---\n{CLEAN}...\n---\n",
    "tabs after colons and at line ends": edited("max_steps: 4", "max_steps:\t4\t"),
    "one name for a list": edited("[push_to_hub_revision]", "push_to_hub_revision").replace("[score]", "score"),
    "empty keys": CLEAN + "  keep:\n  slurm:\npush_to_hub_revision:\n",
    "another case": edited("callbacks: [push_to", "Callbacks: [PUSH_TO").replace(
        "scheduler: local", "Scheduler: Local"
    ),
    "hyphens": CLEAN.replace("_", "-"),
    "quoted numbers and booleans": edited("every: 2", "every: '2'").replace("false", '"False"'),
    "no": edited("false", "no"),
    "a version without quotes": edited('"1.10"', "1.10"),
    "a time without quotes": edited('{time: "2:00:00"}', "\n      time: 2:00:00"),
    "anchors": edited("every: 2", "<<: &base {every: 2, command: other}").replace("local", "&here local"),
    "an anchor's name used twice": edited("max_steps: 4", "max_steps: &a 4").replace("every: 2", "every: &a 2"),
    "open-r1's switch": edited("callbacks: [push_to_hub_revision]", "push_to_hub_revision: true"),
    "the switch and the list": CLEAN + "push_to_hub_revision: yes\n",
}


def training_keys(recipe):
    return {key: as_yaml(value) for key, value in recipe.keys.items() if key not in OUR_KEYS}


def test_the_clean_recipe(read):
    recipe = read(CLEAN)
    assert recipe.settings.branch(2) == "1.10-step-000000002"
    assert recipe.settings.system_prompt == "Réponds en 日本語.\nMerci\n"
    assert recipe.settings.benchmarks[0].resources.time == "2:00:00"
    assert training_keys(recipe) == {"max_steps": 4}


@pytest.mark.parametrize("form", FORMS)
def test_other_ways_to_write_it_give_the_same_result(read, form):
    clean, other = read(CLEAN), read(FORMS[form])
    assert (other.settings, training_keys(other)) == (clean.settings, training_keys(clean))


def test_words_that_yaml_would_convert_stay_text(read):
    found = read("system_prompt: no\nhub_model_revision: 2025-01-31\nbenchmarks: [{name: 007, command: [a, 1e3, on]}]")
    assert (found.settings.system_prompt, found.settings.prefix) == ("no", "2025-01-31")
    assert (found.settings.benchmarks[0].name, found.settings.benchmarks[0].command) == ("007", ["a", "1e3", "on"])


def test_text_is_utf8_under_any_locale(read):
    code = "import sys, onsave.settings.recipe as r; print(ascii(r.read_recipe(sys.argv[1]).settings.system_prompt))"
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    recipe = read(CLEAN)
    assert run(sys.executable, "-c", code, recipe.name, env=env).stdout.strip() == ascii(recipe.settings.system_prompt)


def test_a_tilde_is_the_home_folder(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    read("output_dir: ~/my runs\nonsave: {catalogue: ~/my list.yaml}")
    recipe = read_recipe("~/my recipe.yaml")
    assert (recipe.output_dir, recipe.settings.catalogue) == (tmp_path / "my runs", [str(tmp_path / "my list.yaml")])


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(40))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60))
MISTAKES = {
    "repeated key": (CLEAN + "max_steps: 5\n", 'line 13: "max_steps" is given twice, first on line 5'),
    "repeated inner key": (CLEAN + "  scheduler: slurm\n", 'line 13: "scheduler" is given twice'),
    "two spellings": (CLEAN + "Max-Steps: 5\n", "line 13: max_steps is given in two spellings"),
    "tabs": (edited("  scheduler", "\tscheduler"), "line 12: this line is indented with a tab"),
    "no-break indentation": (edited("  scheduler", "\xa0\xa0dtype"), "line 12: this line has a no-break space"),
    "no-break separator": (edited("callbacks: [", "callbacks:\xa0["), "line 1: this line has a no-break space"),
    "Markdown fence": (f"```yaml\n{CLEAN}```", "line 1: this line is a Markdown fence"),
    "misspelt": (edited("scheduler", "schedular"), 'line 12: unknown key "schedular". Did you mean "scheduler"?'),
    "wrong type": (edited("every: 2", "every: often"), "line 9: benchmarks[0].every: must be a valid integer"),
    "wrong switch": (CLEAN + "push_to_hub_revision: v2\n", "line 13: push_to_hub_revision: must be true or false"),
    "open quote": ('a: "b\nc: d\n', "begun on line 1"),
    "latin-1": (b"a: b\nc: caf\xe9\n", "line 2: this is not UTF-8 text"),
    **{name: (CLEAN.encode(name), "the file as UTF-8") for name in ("utf-16-le", "utf-16-be", "utf-32")},
    "tabs in UTF-16": (edited("  scheduler", "\tscheduler").encode("utf-16"), "line 12: this line is indented with a"),
    "control character": ("a: b\nc: \x1b[0m\n", "line 2: it holds a control character"),
    "NUL escape": ('a: "\\0"\n', "line 1: this text holds an escape"),
    "python tag": ("a: !!python/object/apply:os.getcwd []\n", "line 1: the tag"),
    "two documents": (CLEAN + "---\na: b\n", "line 14: a second YAML document"),
    "bare template": ("chat_template: {{ text }}\n", "line 1: a key must be a name"),
    "empty": ("", "it holds no keys"),
    "no space after the colon": ("max_steps:4", "it holds no keys"),
    "over 1 MiB": ("#" * 2**20 + "\na: b", "over 1 MiB"),
    "deep": ("a: " + "[" * 100_000, "nested over 50 deep"),
    "deep blocks": ("- " * 100_000, "nested over 50 deep"),
    "wide aliases": (BOMB, "aliases expand to over 1 MiB"),
    "deep aliases": (CHAIN, "line 50: it is nested over 50 deep"),
    "an alias of itself": ("a: &a [*a]", "has no complete anchor"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_with_its_line(error_of, mistake):
    content, message = MISTAKES[mistake]
    assert message in error_of(content)
    assert "my recipe.yaml" in error_of(content)


def test_the_limits_themselves_are_allowed(read):
    assert training_keys(read("a: " + "[" * 49 + "]" * 49))
    assert training_keys(read("a: " + "b" * (2**20 - 3)))


def test_a_missing_or_endless_file_is_refused(tmp_path):
    for path, message in [(tmp_path / "no.yaml", "No such file"), (tmp_path, "Is a directory"), ("/dev/zero", "1 MiB")]:
        with pytest.raises(Problems, match=message):
            read_recipe(path)


@pytest.mark.parametrize("line", ["hub_token: secret-word: x", "hub_token: [secret-word]", "hub_token: *secret-word"])
def test_a_broken_line_does_not_show_its_token(error_of, line):
    assert "secret-word" not in error_of(line)


def test_a_problem_gets_the_line_of_the_nearest_key(read):
    keys = [("benchmarks", 0, "resources", "gpus"), ("onsave", "keep"), ("save_steps",)]
    located = read(CLEAN).locate(Problem("", key) for key in keys)
    assert [problem.place.split("my ")[-1] for problem in located] == [
        "recipe.yaml, line 10",
        "recipe.yaml, line 11",
        "recipe.yaml",
    ]


PIECES = st.sampled_from([*(bytes([mark]) for mark in b"\t\n\r :-[]{}&*!|>'\"#%@`?,~\\\0\xff"), b"<<: ", b"*a", b"&a "])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 9), PIECES | st.binary(max_size=3)), max_size=5))
def test_damaged_bytes_give_a_recipe_or_located_problems(tmp_path_factory, edits):
    content = CLEAN.encode()
    for start, length, piece in edits:
        content = content[:start] + piece + content[start + length :]
    (path := tmp_path_factory.getbasetemp() / "damaged.yaml").write_bytes(content)
    try:
        assert isinstance(training_keys(read_recipe(path)), dict)
    except Problems as error:
        assert all(problem.place.startswith(str(path)) for problem in error.problems)


def test_a_tilde_of_no_known_user_is_an_ordinary_name(read):
    assert read("onsave: {catalogue: ~nobody-here/x}").settings.catalogue[0].endswith("/~nobody-here/x")


def test_text_for_a_harness_stays_text(read):
    entry = "{name: a, harness: lm-eval, tasks: a, model_args: {revision: 1.10, subfolder: '007', seed: 7}}"
    (benchmark,) = read(f"benchmarks: [{entry}]").settings.benchmarks
    assert benchmark.model_args == {"revision": "1.10", "subfolder": "007", "seed": 7}
