"""Publish, score, kill and resume, with the libraries of the environment that runs this."""

import json
import runpy
import signal
import sys
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from onsave.base.errors import BadInput
from onsave.benchmarks.interpreters import require_right_reader
from tests.support import ranks, runs
from tests.support.exports import assert_same_weights
from tests.support.recipes import BIN, project, run  # noqa: F401

pytestmark = pytest.mark.stacks

SCRIPT = Path(__file__).with_name("open_r1_sft.py")
# Scores the size of the weights that it downloads from the commit that it is given.
SCORE = """
import json, os, huggingface_hub
given = os.environ
path = huggingface_hub.hf_hub_download(given["ONSAVE_MODEL"], "model.safetensors", revision=given["ONSAVE_REVISION"])
json.dump({"step": int(given["ONSAVE_STEP"]), "bytes": os.path.getsize(path)}, open(given["ONSAVE_RESULT"], "w"))
"""
# Ten batches an epoch, so that its fourth step has one batch only.
TRAINING = {"max_steps": 6, "gradient_accumulation_steps": 3, "learning_rate": 0.01, "report_to": "none"}


def start(recipe, **env):
    def main():
        sys.argv = [str(SCRIPT), "--config", recipe]
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return ranks.Ranks(main, env=env)


def test_a_killed_run_resumes_and_every_checkpoint_is_published_and_scored(project, hub):  # noqa: F811
    start(project.recipe(name="stock.yaml", output_dir="stock", callbacks=None, **TRAINING)).results()
    recipe = project.recipe(
        callbacks=["push_to_hub_revision", "auto_resume", "save_on_preemption"],
        hub_model_id=runs.REPO,
        hub_model_revision="v1",
        benchmarks=[{"name": "size", "command": [sys.executable, "-c", SCORE]}],
        onsave={"scheduler": "local"},
        **TRAINING,
    )

    killed = start(recipe, KILL_AT_STEP="3")
    assert killed.join() == [-signal.SIGKILL], killed.output
    resumed = start(recipe)
    resumed.results()

    assert "out/checkpoint-2" in resumed.output
    run(BIN / "onsave", "sync", "out", "--wait")
    published = project.revisions()
    assert [found["revision"] for found in published.values()] == [runs.branch(step, "v1") for step in (2, 4, 6)]
    for step, found in published.items():
        folder, stock = Path(snapshot_download(runs.REPO, revision=found["revision"])), Path(f"stock/checkpoint-{step}")
        assert_same_weights(folder, stock)
        size = (folder / "model.safetensors").stat().st_size
        assert found["benchmarks"]["size"]["scores"] == {"step": step, "bytes": size}
    run(BIN / "onsave", "verify", "out")


@pytest.mark.parametrize("command", [["onsave", "check"], ["onsave", "train", "sft"], ["trl", "sft"]], ids=" ".join)
def test_a_trl_that_is_too_old_for_the_commands_says_what_to_use(project, command):  # noqa: F811
    if not version("trl").startswith("0."):
        pytest.skip("this trl has the commands")
    if command[0] == "trl" and version("transformers").startswith("5."):
        pytest.skip("the command of this trl does not start with transformers 5")

    done = run(BIN / command[0], *command[1:], "--config", project.recipe(), status=2)

    assert "Traceback" not in done.stderr
    assert all(part in done.stderr for part in (f"trl {version('trl')} ", "trl 1.0", "get_callbacks"))


def test_a_harness_may_have_transformers_4_only_for_the_models_of_transformers_4(tmp_path):
    def read(saved_by):
        (tmp_path / "config.json").write_text(json.dumps({"transformers_version": saved_by}))
        require_right_reader(sys.executable, tmp_path)

    read("4.52.3")
    with pytest.raises(BadInput, match="rope_theta") if version("transformers").startswith("4.") else nullcontext():
        read("5.6.0")
