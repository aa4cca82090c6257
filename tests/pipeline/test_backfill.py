import pytest
import yaml

from tests.support import runs
from tests.support.rig import Rig
from tests.support.runs import REPO, branch, probe

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    def write(*benchmarks, **block):
        (path := tmp_path / "bench.yaml").write_text(yaml.safe_dump({"benchmarks": benchmarks, "onsave": block}))
        return path

    return write


def test_backfill_submits_what_is_missing_or_changed_and_nothing_twice(rig, slurm, command, recipe):
    run = rig(scheduler="slurm")
    for step in (1, 2, 3):
        run.save(step, last=step == 3)
    run.upload()
    config = recipe(probe(every=2))

    before = sorted(run.out.rglob("*"))
    status, output = command("bench", run.out, "--config", config, "--dry-run")
    assert status == 0 and output.count("#SBATCH --job-name") == 2
    assert sorted(run.out.rglob("*")) == before and not slurm.jobs()

    assert command("bench", run.out, "--config", config)[0] == 0
    assert command("bench", run.out, "--config", config, "--wait")[0] == 0
    assert [entry.score("probe/step") for entry in run.ledger.read().entries] == [None, 2, 3]
    command("bench", run.out, "--config", recipe(probe(every=2, resources={"cpus": 2})))
    assert len(slurm.jobs()) == 2

    command("bench", run.out, "--config", recipe(probe(before="import os; os.environ['ONSAVE_STEP'] += '0'")), "--wait")
    assert [entry.score("probe/step") for entry in run.ledger.read().entries] == [10, 20, 30]
    assert len(slurm.jobs()) == 5


def test_any_hub_model_is_scored_by_its_commit(out, hub, command, recipe, tmp_path):
    other = Rig(tmp_path / "other", hub_model_id=REPO)
    other.save(7)
    other.upload()
    arguments = ("bench", out, "--config", recipe(probe(), scheduler="local"), "--model", REPO, "--wait")
    assert command(*arguments, "--revision", branch(7))[0] == 0
    assert "0 new jobs" in command(*arguments, "--revision", branch(7))[1]
    (found,) = runs.status(out)
    assert found["step"] == 7
    assert runs.told(found["benchmarks"]["probe"])["ONSAVE_REVISION"] == other.entry(7).push.commit

    status, output = command(*arguments, "--revision", "nope")
    assert status == 2 and "no revision nope" in output
    status, output = command(*arguments, "--step", 7)
    assert status == 2 and "is taken" in output
