"""The hook for stock trl: when it does nothing, and what it does in the user's own scripts."""

import os
import runpy
import sys
from pathlib import Path

import pytest

from tests.support import ranks
from tests.support.recipes import BIN, ROOT, run

PARSE = """
from dataclasses import dataclass, field
import trl

@dataclass
class Config(trl.SFTConfig):
    {fields}

parser = trl.TrlParser((trl.ScriptArguments, Config, trl.ModelConfig))
script, args, model = parser.parse_args_and_config()
"""
TRAIN = """
import datasets, onsave
rows = datasets.load_dataset(script.dataset_name, split="train")
trl.SFTTrainer(model.model_name_or_path, args, train_dataset=rows, callbacks={callbacks}).train()
"""
OPEN_R1_FIELDS = """callbacks: list[str] = field(default_factory=list)
    benchmarks: list[str] = field(default_factory=list)
    hub_model_revision: str = "main"
    chat_template: str | None = None"""


def python(code, **env):
    return run(sys.executable, "-c", code, env=os.environ | env).stdout.strip()


def start_script(path, *arguments):
    def main():
        sys.argv = [str(path), *arguments]
        runpy.run_path(str(path), run_name="__main__")

    return ranks.Ranks(main)


def test_the_installed_path_file_is_current():
    [installed] = BIN.parent.glob("lib/*/site-packages/onsave.pth")
    assert installed.read_text() == (ROOT / "callbacks/onsave.pth").read_text(), "install onsave again"


def test_an_interpreter_loads_nothing_for_the_hook():
    code = (
        f"import site, sys; old = set(sys.modules); site.addpackage({str(ROOT / 'callbacks')!r}, 'onsave.pth', set())"
    )
    loaded = run(sys.executable, "-S", "-c", f"{code}; print(*set(sys.modules) - old, type(sys.meta_path[0]).__name__)")
    assert [name for name in loaded.stdout.split() if not name.startswith("encodings")] == ["OnsaveHook"]
    assert python("import sys, json; print([name for name in sys.modules if 'onsave' in name])") == "[]"


@pytest.mark.parametrize(("switch", "expected"), [("", "True False"), ("0", "True False"), ("1", "False False")])
def test_importing_trl_wraps_its_command_unless_switched_off(switch, expected):
    code = "import sys; from trl.cli.commands import TrainingCommand as T"
    code += "; print(hasattr(T.run, '__wrapped__'), 'onsave' in sys.modules)"
    assert python(code, ONSAVE_DISABLE_HOOK=switch) == expected


@pytest.mark.parametrize("text", ["a: 1.10\nsystem_prompt: x", "a: 1\na: 2", "a: [", "", "a: {callbacks: []}"])
def test_a_recipe_without_our_keys_goes_to_stock_trl(tmp_path, capsys, text):
    from trl.cli.commands import TrainingCommand
    from trl.cli.commands.base import CommandContext

    from onsave.trl.hook import run_command

    (tmp_path / "a.yaml").write_text(text)
    call = (TrainingCommand("sft"), None, CommandContext(["sft", "--config", str(tmp_path / "a.yaml")]))
    assert run_command(lambda *given: given, *call) == call
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_onsave_reports_a_broken_recipe_that_has_its_keys(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text("callbacks: [auto_resume]\nonsave:\n\tbaseline: true\n", encoding)
    done = run(BIN / "trl", "sft", "--config", "a.yaml", cwd=tmp_path, status=2)
    assert (
        done.stderr == "error: a.yaml, line 3: this line is indented with a tab. YAML needs spaces: replace the tabs.\n"
    )


def test_the_parser_of_a_recipe_without_our_keys_is_stock(tmp_path):
    from trl import ScriptArguments, TrlParser

    (tmp_path / "a.yaml").write_text("dataset_name: 1.10\ntorch_dtype: a")
    arguments = ["--config", str(tmp_path / "a.yaml")]
    parsed, remaining = TrlParser(ScriptArguments).parse_args_and_config(arguments, True)
    assert (parsed.dataset_name, remaining) == (1.1, ["--torch_dtype", "a"])


@pytest.mark.slow
def test_trl_script_under_any_launcher(project):
    import trl

    process = start_script(Path(trl.__file__).parent / "scripts/sft.py", "--config", project.recipe())
    process.results()
    assert process.output.count("onsave: recipe.yaml: callbacks push_to_hub_revision\n") == 1
    assert list(project.revisions()) == [2, 4]


@pytest.mark.slow
@pytest.mark.parametrize(("block", "steps"), [(None, [2, 4]), ({"publish_every": 4}, [4])])
def test_a_script_keeps_the_keys_that_it_declares(project, block, steps):
    own = "assert (args.callbacks, args.chat_template) == (['push_to_hub_revision'], 'mine')\n"
    script = PARSE.format(fields=OPEN_R1_FIELDS) + own + TRAIN.format(callbacks="onsave.get_callbacks(args, model)")
    Path("train.py").write_text(script)
    recipe = project.recipe(hub_model_revision="v1", chat_template="mine", onsave=block)
    process = start_script("train.py", "--config", recipe)
    process.results()
    assert ("recipe.yaml: callbacks" in process.output) == bool(block)
    assert [entry["revision"] for entry in project.revisions().values()] == [f"v1-step-{step:09}" for step in steps]


@pytest.mark.slow
def test_callbacks_that_are_never_attached_are_an_error(project):
    Path("train.py").write_text(PARSE.format(fields="pass"))
    process = start_script("train.py", "--config", project.recipe())
    assert process.join() == [2]
    assert "error: the callbacks push_to_hub_revision were never attached" in process.output


@pytest.mark.slow
def test_a_script_gets_back_what_it_asked_for(project):
    def parse():
        import atexit

        import trl

        parser = trl.TrlParser(trl.SFTConfig)
        parser.add_argument("--mine")
        arguments = ["--config", "recipe.yaml", "--mine", "a", "--other", "b", "--callbacks", "auto_resume"]
        args, added, *remaining = parser.parse_args_and_config(arguments, True, separate_remaining_strings=True)
        atexit._clear()
        return args.max_steps, vars(added), remaining

    project.recipe(dataset_name=None)
    assert ranks.run(parse) == [(4, {"mine": "a"}, [["--model_name_or_path", "model"], ["--other", "b"]])]
