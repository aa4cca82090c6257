"""`format_1/` is a run as format 1 stores it. It must open in every later version, so never write it anew."""

import shutil
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.rig import value_in


@pytest.mark.slow
def test_a_run_in_format_1_is_read_and_finished(out, command):
    shutil.copytree(Path(__file__).with_name("format_1"), out)
    assert runs.states(out) == [(1, "superseded"), (1, "published"), (2, "pending"), (3, "pending")]

    assert command("sync", out, "--wait")[0] == 0
    assert command("verify", out)[0] == 0
    revisions = runs.published(out).values()
    assert [value_in(Path(found["path"], "model.safetensors").read_bytes()) for found in revisions] == [11, 2, 3]
    assert [found["benchmarks"]["mine"]["scores"]["m"] for found in revisions] == [0.5, 2, 3]
