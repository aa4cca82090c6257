"""The estimate of what a run stores on the Hub, for a model of 7 billion parameters in bfloat16."""

import json
from argparse import Namespace

import pytest

from onsave.settings.parse import parse_settings

pytestmark = pytest.mark.slow
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
REVISION = 2 * 6_738_415_616
STATE = 6 * REVISION  # sharded training saves the weights and two Adam moments in float32


@pytest.fixture
def estimate(tmp_path):
    """Gives the estimate, and the warning about the Hub's quota if there is one."""
    from onsave.trl.storage import estimate_storage, storage_problems

    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def run(max_steps, **keys):
        settings = parse_settings({"callbacks": "push_to_hub_revision", "hub_model_id": "acme/model", **keys})
        saving = {"save_strategy": "steps", "save_steps": 100, "save_only_model": False, "save_total_limit": 1}
        values = Namespace(model_name_or_path=str(tmp_path), max_steps=max_steps, fsdp=True, deepspeed=None, **saving)
        found = estimate_storage(settings, values)
        problems = [p for p in storage_problems(found, settings, tmp_path) if p.key == ("hub_model_id",)]
        assert all(problem.warning for problem in problems)
        return found, "".join(problem.message for problem in problems)

    return run


def test_every_training_state_is_counted(estimate):
    from onsave.trl.check import _describe_storage

    found, warning = estimate(500)
    assert (found.hub, warning) == (5 * REVISION, "")
    found, warning = estimate(500, resume_from_hub=True)
    assert found.hub == 5 * REVISION + 5 * STATE
    assert "training states up to 404.3 GB" in warning and "36 hours" in warning and "onsave.state_every" in warning
    assert "471.7 GB on the Hub (of that, up to 404.3 GB for resume_from_hub)" in _describe_storage(found)


@pytest.mark.parametrize(
    ("keys", "revisions", "states"),
    [({"state_every": 400}, 10, 3), ({"state_every": 250}, 10, 2), ({"publish_every": 500}, 2, 10)],
)
def test_states_and_revisions_have_their_own_cadences(estimate, keys, revisions, states):
    found, _ = estimate(1000, resume_from_hub=True, **keys)
    assert (found.hub_revisions, found.hub_states) == (revisions * REVISION, states * STATE)


def test_following_the_advice_ends_the_warning(estimate):
    assert estimate(1000, resume_from_hub=True, state_every=1000, publish_every=1000)[1] == ""


def test_keep_revisions_does_not_end_the_warning(estimate):
    found, warning = estimate(1000, keep_revisions={"last": 1})
    assert found.hub == 10 * REVISION and "not known to free" in warning and "state_every" not in warning


def test_a_run_of_unknown_length_is_warned_of_if_few_saves_fit(estimate):
    assert "each revision takes about 13.5 GB and each training state 80.9 GB" in estimate(-1, resume_from_hub=True)[1]
