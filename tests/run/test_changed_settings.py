"""A resume names the training arguments that differ from the checkpoint's."""

import json

import pytest

from onsave.base.errors import OnsaveError
from onsave.checkpoints.layout import SUPPLEMENT
from onsave.checkpoints.stamp import STAMP
from onsave.run.changed_settings import differences, storable, training_settings
from tests.support import tiny
from tests.support.resuming import finish

TOKEN = "hf_" + "a" * 34


@pytest.mark.slow
def test_changed_settings_are_named_for_as_long_as_they_have_no_effect(tmp_path, capsys):
    finish(tiny.trainer(tmp_path))
    finish(tiny.trainer(tmp_path, run_name="another", logging_steps=7))
    assert "differ" not in capsys.readouterr().err
    finish(tiny.trainer(tmp_path, learning_rate=0.5, max_steps=6))
    said = capsys.readouterr().err
    assert "checkpoint-4: learning_rate (was 0.01, is 0.5), max_steps (was 4, is 6)." in said
    assert "keeps the old learning_rate" in said
    finish(tiny.trainer(tmp_path, learning_rate=0.5, max_steps=6))
    assert "checkpoint-6: learning_rate (was 0.01, is 0.5)." in capsys.readouterr().err


@pytest.mark.slow
def test_a_record_of_a_later_format_is_refused(tmp_path):
    finish(tiny.trainer(tmp_path))
    (tmp_path / "checkpoint-4" / SUPPLEMENT).write_text('{"format": 99}')
    (tmp_path / "checkpoint-4" / STAMP).unlink()
    with pytest.raises(OnsaveError, match="Upgrade onsave"):
        finish(tiny.trainer(tmp_path))


def test_no_credential_or_path_is_stored(tmp_path):
    nested = {"token": "hunter2", "api_key": "hunter2", "url": "http://me:hunter2@host", "other": TOKEN, "power": 2}
    nested |= {"apikey": "hunter2", "passwd": "hunter2", "mix": {str(tmp_path): 0.5}}
    stored = training_settings(tiny.arguments(tmp_path, hub_token=TOKEN, lr_scheduler_kwargs=nested))
    assert stored["lr_scheduler_kwargs"]["power"] == 2
    assert not any(text in json.dumps(stored) for text in (TOKEN, "hunter2", tmp_path.name))


def test_nested_settings_and_long_text_are_compared():
    saved = storable({"kwargs": {"a": 1}, "template": "one long text", "removed": 1})
    now = storable({"kwargs": {"a": 1, "b": 2}, "template": "another long text", "added": 1})
    assert list(differences(saved, now).values()) == ["kwargs.b (was null, is 2)", "template"]
