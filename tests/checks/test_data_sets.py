import re

import pytest

from onsave.checks.data_sets import access_problem, describe_cost
from tests.support import hub_routes
from tests.support.benchmarks import resolved
from tests.support.projects import lighteval, offline_lighteval, project  # noqa: F401

OWN = {"name": "b", "harness": "lighteval", "tasks": ["aime24"], "task_files": "mine.py"}


@pytest.mark.parametrize(
    ("entry", "cost"),
    [
        ("aime24", "1,920 answers a revision (64 for each of 30 items), of up to 32,768 tokens"),
        ({"name": "aime24", "generation": {"temperature": 0}}, "30 answers a revision, of up to 32,768 tokens"),
        ({"name": "ifeval", "limit": 20}, "20 answers a revision"),
        ({**OWN, "samples": 4}, "4 answers for each item"),
        (OWN, None),
        ("mmlu", None),
        ({"name": "b", "command": ["true"]}, None),
    ],
)
def test_the_cost_of_a_revision(entry, cost):
    assert describe_cost(*resolved(entry)) == cost


@pytest.fixture
def gated(hub):
    """Only the token "accepted" may read the data set."""

    def gated_check(hub, request):
        if request.token != "accepted":
            raise hub_routes.refusal(403, "Access to this dataset is restricted", "GatedRepo")
        return {}

    hub_routes.ROUTES.insert(0, (["GET"], re.compile("/api/datasets/Idavidrein/gpqa/auth-check"), gated_check))
    yield
    del hub_routes.ROUTES[0]


def test_a_hub_that_does_not_answer_is_a_warning(hub, gated):
    hub.fail(status=503)
    problem = access_problem("Idavidrein/gpqa", "accepted")
    assert problem.warning and "could not be asked" in problem.message


@pytest.mark.slow
def test_check_shows_the_cost_and_whether_gated_data_can_be_read(tmp_path, gated, lighteval, cli, monkeypatch):  # noqa: F811
    from tests.support import tiny

    tiny.save_model(tmp_path / "model")
    (tmp_path / "sft.yaml").write_text(
        "model_name_or_path: model\ndataset_name: data\ncallbacks: [push_to_hub_revision]\nbenchmarks: [gpqa]\n"
        "onsave: {scheduler: local}"
    )
    status, out, err = cli("check", "sft.yaml")
    assert status == 0, err
    assert "1,584 answers a revision" in out and "can be read" not in out
    assert "Idavidrein/gpqa cannot be read with this token. Accept its terms" in err
    monkeypatch.setenv("HF_TOKEN", "accepted")
    _, out, err = cli("check", "sft.yaml")
    assert "the gated data set Idavidrein/gpqa can be read" in out and "gated" not in err
