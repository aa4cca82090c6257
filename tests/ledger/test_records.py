import json
from dataclasses import replace
from pathlib import Path

import pytest

import onsave
from onsave.base.files import UnreadableFile
from onsave.checkpoints.stamp import STAMP
from onsave.intake.intake import Intake
from tests.support.runs import REPO, branch, probe


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 2, "state": 7, "step": "x"}'])
@pytest.mark.parametrize("name", ["save.json", "publication.json", "result-probe-0.json"])
def test_a_damaged_record_is_reported_and_written_anew(rig, hub, cli, name, content):
    run = rig(hub_model_id=REPO, benchmarks=[probe()])
    run.save(1)
    run.score({1: 0.5})
    (path := next(run.entry(1).folder.glob(name))).write_text(content)
    run.save(2)
    status, table, warnings = cli("status", run.out)
    assert status == 0 and branch(2) in table and f"{path.name} is damaged" in warnings

    Intake(run.ledger).adopt()
    run.score({2: 0.7})
    assert [entry.score("probe/m") for entry in run.ledger.read().saves] == [0.5, 0.7]
    assert hub.count("commit") == len(run.queue.submitted) == 2


def test_a_job_whose_attempt_is_damaged_is_not_submitted_again(rig):
    (run := rig(benchmarks=[probe()])).save(1)
    run.score({})
    run.queue.end(run.queue.active()[0], m=0.5)
    next(run.entry(1).folder.glob("attempt-*.json")).write_text("")
    assert run.ledger.read().damaged
    run.dispatch()
    assert (run.entry(1).score("probe/m"), len(run.queue.submitted), run.ledger.read().damaged) == (0.5, 1, [])


def test_records_of_a_later_format_are_refused(rig, cli):
    run = rig()
    (run.ledger.root / "run.json").write_text('{"format": 3}')
    status, _, message = cli("status", run.out)
    assert status == 1 and "Upgrade onsave" in message


def test_every_stored_json_file_has_a_format_version(rig):
    run = rig(benchmarks=[probe()])
    run.save(1)
    run.score({})
    ours = [path for path in run.ledger.root.rglob("*.json") if path.name != "config.json"]
    assert len(ours) > 5 and all(json.loads(path.read_text())["format"] in (1, 2) for path in ours)


@pytest.mark.parametrize("published", [True, False])
def test_a_damaged_record_is_rebuilt_after_its_checkpoint_is_gone(rig, published):
    (run := rig()).save(1)
    if published:
        run.upload()
    (run.entry(1).folder / "save.json").write_text("")
    run.save(2, rotate=True)
    Intake(run.ledger).adopt()
    run.upload()
    assert run.states() == [(1, "published"), (2, "published")] and run.local_value(1) == 1


def test_settings_that_cannot_be_read_back_are_a_clear_error(rig, cli):
    run = rig()
    run.ledger.write_run(replace(run.ledger.read_run(), settings={"from_the_future": 1}))
    status, _, message = cli("sync", run.out)
    assert status == 1 and "from_the_future" in message and "upgrade" in message


@pytest.mark.parametrize(("stored", "state"), [({"held": True}, "held"), ({}, "ready"), ({"error": "x"}, "failed")])
def test_the_states_of_a_final_model_request(rig, stored, state):
    ledger = rig().ledger
    fields = {"format": 1, "checkpoint": "checkpoint-7", "after": 5, **stored}
    (path := ledger.root / "final-model.json").write_text(json.dumps(fields))
    assert ledger.final_model.read().state == state
    ledger.final_model.write(ledger.final_model.read())
    assert json.loads(path.read_text()) == fields


@pytest.mark.parametrize(
    "kind",
    [
        "run",
        "training",
        "current_benchmark",
        "save",
        "upload",
        "publication",
        "deletion",
        "request",
        "attempt",
        "result",
    ],
)
def test_each_kind_of_record_has_one_writer(kind):
    sources = Path(onsave.__file__).parent.rglob("*.py")
    assert len([path for path in sources if f"ledger.write_{kind}(" in path.read_text()]) == 1


def test_a_stamp_of_a_later_format_is_not_taken_for_none(rig):
    (run := rig()).save(1)
    (run.out / "checkpoint-1" / STAMP).write_text('{"format": 9}')
    with pytest.raises(UnreadableFile, match="Upgrade onsave"):
        Intake(run.ledger).adopt()
