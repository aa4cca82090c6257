import errno
import io
import os
import time

import pytest

from onsave.publish.lane import PublishLane
from onsave.stores.hub import HubStore
from tests.support.rig import value_in
from tests.support.runs import REPO, branch, probe


def test_a_step_trained_again_supersedes_its_revision_job_and_files(rig, hub):
    run = rig(hub_model_id=REPO, benchmarks=[probe()])
    (run.write(1, value=10) / "vocab.json").write_text("{}")
    run.record(1)
    run.score({})
    assert "vocab.json" in hub.read(REPO, branch(1))
    (run.out / "checkpoint-1" / "vocab.json").unlink()
    run.save(1, value=20)
    run.score({1: 0.5})

    old, new = run.ledger.read().saves
    assert (old.state, old.jobs["probe"].state) == ("superseded", "cancelled")
    assert run.queue.statuses[old.jobs["probe"].attempt.name].state == "cancelled"
    assert (new.state, new.score("probe/m")) == ("published", 0.5)
    files = hub.read(REPO, branch(1))
    assert value_in(files["model.safetensors"]) == 20 and "vocab.json" not in files


def test_a_pin_that_something_else_rewrote_is_not_published_and_holds_up_no_other(rig):
    run = rig(benchmarks=[probe()])
    run.save(1)
    run.save(2)
    run.write(1, value=99)
    run.score({})
    assert run.states() == [(1, "failed"), (2, "published")]
    assert "changed" in run.entry(1).reason
    assert [job.env["ONSAVE_STEP"] for job in run.queue.submitted] == ["2"]


def test_a_pin_that_is_rewritten_during_its_upload_gets_no_commit(rig, hub, monkeypatch):
    from huggingface_hub import HfApi

    run, stock = rig(hub_model_id=REPO), HfApi.preupload_lfs_files
    monkeypatch.setattr(HfApi, "preupload_lfs_files", lambda *a, **k: (stock(*a, **k), run.write(1, value=99)))
    run.save(1)
    run.upload()
    assert run.states() == [(1, "failed")] and hub.count("commit") == 0


def test_a_commit_that_is_not_what_was_sent_starts_no_job(rig, hub):
    run = rig(hub_model_id=REPO, benchmarks=[probe()])
    hub.keep = lambda content, keep=hub.keep: keep(content.replace(b"llama", b"alpaca"))
    run.save(1)
    run.score({})
    assert run.states() == [(1, "pending")] and "config.json differs" in run.entry(1).reason
    assert not run.queue.submitted
    del hub.keep
    run.upload()
    assert run.states() == [(1, "published")]


def test_a_new_branch_never_shows_the_weights_of_main(rig, hub):
    hub.write(REPO, "main", {"model.safetensors": b"another model", "notes.txt": b"x"})
    run = rig(hub_model_id=REPO)
    run.save(1)
    hub.fail("commit", status=500, times=1)
    run.upload()
    assert hub.read(REPO, branch(1)) == {}
    run.upload()
    assert "notes.txt" not in hub.read(REPO, branch(1)) and run.states() == [(1, "published")]


def test_it_works_without_flock(rig, monkeypatch):
    import fcntl

    from onsave.ledger.backlog import Goal
    from onsave.worker.reconcile import sync

    def refuse(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    (run := rig()).save(1)
    assert sync(run.ledger, Goal.SUBMITTED, timeout=60).exit_status() == 0
    assert run.local_value(1) == 1


def test_finished_work_costs_no_hub_call_and_the_rest_one_query(rig, hub):
    run = rig(hub_model_id=REPO, benchmarks=[probe("a"), probe("b")], score_card=True, best_branch={"by": "a/m"})
    for step in (1, 2, 3):
        run.save(step)
    run.score({1: 0.1})
    run.upload()
    calls, queries = len(hub.calls), run.queue.queries
    run.upload()
    run.dispatch()
    assert (len(hub.calls), run.queue.queries) == (calls, queries + 1)


def test_finished_work_costs_no_file_system_call(rig, monkeypatch):
    run = rig(benchmarks=[probe()], score_card=True, best_branch={"by": "probe/m"}, keep_revisions={"every": 1})
    lane = PublishLane(run.ledger, run.settings, run.store)

    def calls_of_a_pass(steps):
        for step in steps:
            run.save(step)
        run.score(dict.fromkeys(steps, 0.5))
        lane.advance(run.ledger.read(), last_pass=True)
        view, calls = run.ledger.read(), []
        with monkeypatch.context() as patch:
            for module, name in [(os, "stat"), (os, "scandir"), (os, "listdir"), (os, "rename"), (io, "open")]:
                stock = getattr(module, name)
                patch.setattr(module, name, lambda *a, stock=stock, **k: (calls.append(a[0]), stock(*a, **k))[1])
            lane.advance(view, last_pass=True)
        return [str(path) for path in calls]

    few = calls_of_a_pass([1])
    assert calls_of_a_pass(range(2, 6)) == few and str(run.ledger.revisions) not in few


def test_a_branch_starts_empty_even_if_the_history_of_main_was_squashed(rig, hub):
    hub.write(REPO, "main", {"model.safetensors": b"another model"}, squash=True)
    (run := rig(hub_model_id=REPO)).save(1)
    hub.fail("lfs_batch", status=403, message="storage limit reached")
    run.upload()
    assert run.states() == [(1, "failed")] and hub.read(REPO, branch(1)) == {}


def test_a_training_state_that_keeps_failing_holds_up_no_revision(rig, hub):
    run = rig(hub_model_id=REPO, resume_from_hub=True)
    run.save(1)
    stock = hub.answer
    hub.answer = lambda request: None if request.route.endswith("commit/main-state") else stock(request)
    run.upload()
    run.upload()
    assert run.states() == [(1, "published")] and run.entry(1).state_pin.exists()


@pytest.mark.slow
def test_slow_uploads_whose_commits_keep_failing_are_not_progress(rig, hub, monkeypatch):
    stock = HubStore.commit
    monkeypatch.setattr(HubStore, "commit", lambda *args: (time.sleep(0.7), stock(*args))[1])
    monkeypatch.setattr("onsave.publish.lane._LONGEST_BACKOFF", 0)
    (run := rig(hub_model_id=REPO)).save(1)
    hub.fail("commit", status=500)
    lane, beats = PublishLane(run.ledger, run.settings, run.store), []
    for _ in range(5):
        lane.advance(run.ledger.read(), last_pass=False)
        beats.append(run.ledger.progress.read())
    assert hub.count("commit") == 5 and 0 < beats[0] < beats[2] == beats[4]


def test_an_export_that_loses_a_file_is_never_published_without_it(rig, monkeypatch):
    from onsave.publish import publish

    (run := rig()).save(1)
    export = publish.Publisher._export

    def lose_the_weights(*args):
        folder, sha256 = export(*args)
        (folder / "model.safetensors").unlink()
        return folder, sha256

    with monkeypatch.context() as patch:
        patch.setattr(publish.Publisher, "_export", lose_the_weights)
        run.upload()
    assert run.states() == [(1, "pending")]
    run.upload()
    assert run.local_value(1) == 1
