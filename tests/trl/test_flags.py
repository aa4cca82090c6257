"""Flags on a training command line."""

from onsave.base.errors import Problem
from onsave.settings.recipe import OUR_KEYS
from onsave.trl.flags import apply_flags, recipe_of, split_flags, words_of

RECIPE = """\
callbacks: [push_to_hub_revision]
hub_model_revision: "1.10"
overwrite_hub_revision: false
system_prompt: Think.
benchmarks:
  - {name: mine, command: [score]}
onsave:
  scheduler: local
"""


def test_flags_override_the_recipe(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(RECIPE)
    words = ["--config", str(path), "--hub-model-revision=2.10", "--overwrite_hub_revision", "--seed", "-1"]
    words += ["--callbacks", "auto_resume", "push_to_hub_revision", "--system_prompt", "{be: brief}"]
    words += ["--onsave.slurm.time", "1:00:00", "--onsave", '{"baseline": true}', "--benchmarks", "gsm8k"]
    recipe, others = apply_flags(recipe_of(split_flags(words)), split_flags(words), OUR_KEYS)
    assert words_of(others) == ["--seed", "-1"]
    assert recipe.settings.stored() == {
        "callbacks": ["auto_resume", "push_to_hub_revision"],
        "hub_model_revision": "2.10",
        "overwrite_hub_revision": True,
        "system_prompt": "{be: brief}",
        "benchmarks": [{"name": "gsm8k"}],
        "baseline": True,
        "scheduler": "local",
        "slurm": {"time": "1:00:00"},
    }
    assert recipe.locate([Problem("", ("benchmarks", 0))])[0].place == "--benchmarks"
