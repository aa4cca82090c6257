import os

import pytest

from onsave.pipeline import final_model
from tests.support.rig import value_in


@pytest.fixture
def ended(rig):
    run = rig()
    (run.out / "model.safetensors").write_bytes(b"an earlier run's")
    os.utime(run.out / "model.safetensors", (0, 0))
    run.save(7)
    run.ledger.template.mkdir()
    (run.ledger.template / "config.json").write_bytes((run.out / "checkpoint-7" / "config.json").read_bytes())
    final_model.request(run.ledger, run.out / "checkpoint-7")
    return run


def test_it_is_held_until_the_script_ends_or_a_sync_comes(ended, command):
    ended.maintain()
    assert (ended.out / "model.safetensors").read_bytes() == b"an earlier run's"
    (ended.out / "config.json").write_text("the script's")
    assert command("sync", ended.out)[0] == 0
    assert value_in((ended.out / "model.safetensors").read_bytes()) == 7
    assert (ended.out / "config.json").read_text() == "the script's"


def test_a_model_that_the_script_saved_itself_is_left_alone(ended):
    (ended.out / "model.safetensors").write_bytes(b"merged")
    final_model.make_ready(ended.ledger)
    ended.maintain()
    assert (ended.out / "model.safetensors").read_bytes() == b"merged"
    assert ended.ledger.final_model.read() is None
