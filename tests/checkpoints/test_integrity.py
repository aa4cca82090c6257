"""Incomplete checkpoint folders, built file by file. The tests of auto_resume damage real checkpoints."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from onsave.checkpoints.integrity import find_damage, why_unresumable
from onsave.checkpoints.stamp import write_stamp


@pytest.fixture
def weights_only(tmp_path):
    save_file({"weight": torch.ones(4)}, tmp_path / "model.safetensors")
    (tmp_path / "trainer_state.json").write_text('{"global_step": 2}')
    return tmp_path


def test_weights_alone_are_complete_but_cannot_be_resumed(weights_only):
    assert find_damage(weights_only) is None
    assert "no training state" in why_unresumable(weights_only)


def test_a_folder_that_is_not_there_is_not_complete(tmp_path):
    assert "trainer_state.json is missing" in find_damage(tmp_path / "checkpoint-2")


def test_the_marker_of_an_unfinished_save_counts_unless_a_later_save_was_stamped(weights_only):
    marker = weights_only / "checkpoint-is-incomplete.txt"
    write_stamp(weights_only, 2)
    marker.touch()
    assert marker.name in find_damage(weights_only)
    write_stamp(weights_only, 2)
    assert find_damage(weights_only) is None


def test_a_download_needs_no_training_arguments(weights_only):
    (weights_only / "training_args.bin").write_bytes(b"secret")
    write_stamp(weights_only, 2)
    (weights_only / "training_args.bin").unlink()
    assert find_damage(weights_only) is None


def test_weights_in_several_files_need_their_index_and_each_file(weights_only):
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    (weights_only / "model.safetensors").rename(weights_only / first)
    assert "weights" in find_damage(weights_only)
    (weights_only / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": first, "b": second}}))
    assert find_damage(weights_only) == f"{second} is missing"


def test_a_file_that_only_some_runs_have_can_be_asked_for(weights_only):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        torch.save({}, weights_only / name)
    assert why_unresumable(weights_only) is None
    assert why_unresumable(weights_only, ["scaler.pt"]) == "scaler.pt is missing"


@pytest.mark.slow
def test_checking_imports_no_torch():
    code = "import onsave.checkpoints.integrity, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
