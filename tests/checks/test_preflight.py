import shutil

import pytest

from onsave.checks.preflight import preflight
from onsave.publish.outcomes import mark_pending
from onsave.settings.parse import parse_settings
from tests.support.hub import TOKEN
from tests.support.runs import REPO, branch


def errors(out, **keys):
    problems = preflight(parse_settings({"callbacks": "push_to_hub_revision", **keys}), out)
    return " ".join(problem.message for problem in problems if not problem.warning)


@pytest.mark.parametrize("repo", [REPO, None])
def test_branches_of_another_run_are_refused(rig, hub, repo):
    first = rig(hub_model_id=repo)
    first.save(1, value=10)
    first.upload()
    assert not errors(first.out, hub_model_id=repo)
    for records in ("steps", "plans"):
        shutil.rmtree(first.ledger.root / records, ignore_errors=True)
    (first.ledger.root / "run.json").unlink()

    assert f"{branch(1)} belongs to another run" in errors(first.out, hub_model_id=repo)
    assert not errors(first.out, hub_model_id=repo, hub_model_revision="v2")
    assert not errors(first.out, hub_model_id=repo, overwrite_hub_revision=True)

    second = rig(run_id="b" * 32, hub_model_id=repo)  # as if the Hub had been down at its start
    second.save(1, value=20)
    second.upload()
    assert "another run" in second.entry(1).reason
    second = rig(run_id="b" * 32, hub_model_id=repo, overwrite_hub_revision=True)
    mark_pending(second.ledger, [second.entry(1)])
    second.upload()
    assert second.states() == [(1, "published")]


def test_the_token_is_checked_at_the_start(out, hub, monkeypatch):
    assert not errors(out, hub_model_id=REPO)
    assert "cannot create it" in errors(out, hub_model_id="stranger/model")
    assert "rejected the token" in errors(out, hub_model_id=REPO, hub_token="hf_wrong")
    hub.tokens[TOKEN] = "read"
    assert "read-only" in errors(out, hub_model_id=REPO)
    monkeypatch.delenv("HF_TOKEN")
    assert "no Hub token" in errors(out, hub_model_id=REPO)
    assert not hub.repos and not out.exists()


def test_a_hub_that_does_not_answer_at_the_start_is_a_warning(out, hub):
    hub.fail(freeze=True)
    settings = parse_settings({"callbacks": "push_to_hub_revision", "hub_model_id": REPO, "hub_timeout": 0.2})
    assert [(problem.warning, "cannot be reached" in problem.message) for problem in preflight(settings, out)] == [
        (True, True)
    ]


def test_a_new_prefix_waits_for_what_is_pending_under_the_old(rig):
    (run := rig()).save(1)
    assert "under another prefix" in errors(run.out, hub_model_revision="v2")
    run.upload()
    assert not errors(run.out, hub_model_revision="v2")


@pytest.mark.parametrize(
    ("permissions", "expected"),
    [(["repo.content.read"], f"the Hub token is read-only. Use one that may write to {REPO}."), (["repo.write"], "")],
)
def test_a_fine_grained_token_must_be_able_to_write(out, hub, monkeypatch, permissions, expected):
    from huggingface_hub import HfApi

    token = {"role": "fineGrained", "fineGrained": {"scoped": [{"permissions": permissions}]}}
    monkeypatch.setattr(HfApi, "whoami", lambda *args, **options: {"name": "acme", "auth": {"accessToken": token}})
    assert errors(out, hub_model_id=REPO) == expected
