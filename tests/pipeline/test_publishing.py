import errno
import json
import os
import shutil
import time
from dataclasses import replace

import pytest

from onsave.ledger.records import PushRecord
from onsave.pipeline.intake import Intake
from onsave.pipeline.preflight import preflight
from onsave.settings.parse import parse_settings
from tests.support.hub import TOKEN
from tests.support.rig import Rig, value_in
from tests.support.runs import REPO, branch, probe


def errors(out, **keys):
    problems = preflight(parse_settings({"callbacks": "push_to_hub_revision", **keys}), out)
    return " ".join(problem.message for problem in problems if not problem.warning)


def test_a_step_trained_again_supersedes_its_revision_job_and_files(rig, hub):
    run = rig(hub_model_id=REPO, benchmarks=[probe()])
    (run.write(1, value=10) / "vocab.json").write_text("{}")
    run.record(1)
    run.score({})
    assert "vocab.json" in hub.read(REPO, branch(1))
    (run.out / "checkpoint-1" / "vocab.json").unlink()
    run.save(1, value=20)
    run.score({1: 0.5})

    old, new = run.ledger.read().entries
    assert (old.state, old.jobs["probe"].state) == ("superseded", "cancelled")
    assert run.queue.statuses[old.jobs["probe"].name].state == "cancelled"
    assert (new.state, new.score("probe/m")) == ("published", 0.5)
    files = hub.read(REPO, branch(1))
    assert value_in(files["model.safetensors"]) == 20 and "vocab.json" not in files


def test_saving_a_step_again_leaves_its_pin_as_it_was(rig):
    from onsave.checkpoints.pin import prepare_rewrite

    run = rig()
    run.save(1, value=10)
    prepare_rewrite(run.out / "checkpoint-1")
    (run.write(1, value=20) / "trainer_state.json").unlink()  # killed before the save was whole
    Intake(run.ledger).adopt()
    run.upload()
    assert run.local_value(1) == 10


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


def test_a_run_that_was_copied_elsewhere_is_finished_there(rig, tmp_path):
    run = rig()
    run.save(1)
    run.save(2, rotate=True)
    shutil.copytree(run.out, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(run.out)
    moved = Rig(tmp_path / "copy")
    Intake(moved.ledger).adopt()
    moved.upload()
    assert moved.states() == [(1, "published"), (2, "published")]


def test_it_works_without_hard_links(rig, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    run = rig()
    run.save(1)
    run.save(2, rotate=True)
    run.upload()
    assert [run.local_value(1), run.local_value(2)] == [1, 2]


def test_it_works_without_flock(rig, monkeypatch):
    import fcntl

    from onsave.pipeline.backlog import Goal
    from onsave.pipeline.sync import sync

    def refuse(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    (run := rig()).save(1)
    assert sync(run.ledger, Goal.SUBMITTED, patience=60).exit_status() == 0
    assert run.local_value(1) == 1


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 1, "state": 7, "step": "x"}'])
@pytest.mark.parametrize("name", ["save.json", "push.json", "job-probe.json"])
def test_a_damaged_record_is_reported_and_written_anew(rig, hub, cli, name, content):
    run = rig(hub_model_id=REPO, benchmarks=[probe()])
    run.save(1)
    run.score({1: 0.5})
    (run.entry(1).folder / name).write_text(content)
    run.save(2)
    status, table, warnings = cli("status", run.out)
    assert status == 0 and branch(2) in table and f"{name} is damaged" in warnings

    Intake(run.ledger).adopt()
    run.score({2: 0.7})
    assert [entry.score("probe/m") for entry in run.ledger.read().entries] == [0.5, 0.7]
    assert hub.count("commit") == len(run.queue.submitted) == 2


def test_records_of_a_later_format_are_refused(rig, cli):
    run = rig()
    (run.ledger.root / "run.json").write_text('{"format": 2}')
    status, _, message = cli("status", run.out)
    assert status == 1 and "Upgrade onsave" in message


def test_every_stored_json_file_has_a_format_version(rig):
    run = rig(benchmarks=[probe()])
    run.save(1)
    run.score({})
    ours = [path for path in run.ledger.root.rglob("*.json") if path.name != "config.json"]
    assert len(ours) > 5 and all(json.loads(path.read_text())["format"] == 1 for path in ours)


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
    second.ledger.write_push(second.entry(1), PushRecord())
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


def test_checkpoints_that_were_there_before_a_new_run_are_not_published_as_its_own(rig):
    run = rig()
    run.write(1)
    run.write(2)
    Intake(run.ledger).disown(beyond=1)
    Intake(run.ledger).adopt()
    assert run.states() == [(1, "pending"), (2, "skipped")]


def test_verify_names_each_file_and_downloads_no_weights(rig, hub, command):
    run = rig(hub_model_id=REPO)
    for step in (1, 2, 3, 4):
        run.save(step)
    run.upload()
    assert command("verify", run.out)[0] == 0

    repo = hub.repos[REPO]
    hub.write(REPO, branch(1), {"config.json": b"{}", "README.md": None, "extra.txt": b"x"})
    repo.branches[branch(2)] = repo.branches[branch(4)]
    del repo.branches[branch(3)]
    for commit in repo.commits.values():
        hub.contents.pop(getattr(commit.files.get("model.safetensors"), "sha256", None), None)
    status, output = command("verify", run.out)
    assert status == 1
    assert set(output.splitlines()) >= {
        f"{branch(1)}: config.json differs",
        f"{branch(1)}: README.md is missing",
        f"{branch(1)}: extra.txt is extra",
        f"{branch(2)}: model.safetensors differs",
        f"{branch(2)}: onsave.json differs",
        f"{branch(3)}: the branch is missing",
        f"{branch(4)}: ok",
    }


def test_verify_reads_the_local_store(rig, cli):
    (run := rig()).save(1)
    run.upload()
    weights = run.ledger.revisions / branch(1) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    status, output, _ = cli("verify", run.out)
    assert status == 1 and "model.safetensors differs" in output


def test_a_branch_starts_empty_even_if_the_history_of_main_was_squashed(rig, hub):
    hub.write(REPO, "main", {"model.safetensors": b"another model"}, squash=True)
    (run := rig(hub_model_id=REPO)).save(1)
    hub.fail("lfs_batch", status=403, message="storage limit reached")
    run.upload()
    assert run.states() == [(1, "failed")] and hub.read(REPO, branch(1)) == {}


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


def test_a_step_that_was_saved_again_without_onsave_is_adopted_as_a_new_save(rig):
    (run := rig()).save(1, value=10)
    os.utime(run.write(1, value=20) / "onsave-checkpoint.json", (0, 0))
    Intake(run.ledger).adopt()
    run.upload()
    assert run.states() == [(1, "superseded"), (1, "published")] and run.local_value(1) == 20


def test_no_abandoned_save_stays_on_its_branch_unnoticed(rig, cli):
    (run := rig(publish_every=10)).save(3, value=10, last=True)
    run.upload()
    run.save(3, value=20)
    run.upload()
    assert run.local_value(3) == 20
    run.ledger.write_save(replace(run.save(3, value=30), skipped="no room"))
    status, output, _ = cli("verify", run.out)
    assert status == 1 and f"{branch(3)}: holds a save from before a rollback" in output


def test_a_new_prefix_waits_for_what_is_pending_under_the_old(rig):
    (run := rig()).save(1)
    assert "under another prefix" in errors(run.out, hub_model_revision="v2")
    run.upload()
    assert not errors(run.out, hub_model_revision="v2")


def test_a_training_state_that_keeps_failing_holds_up_no_revision(rig, hub):
    run = rig(hub_model_id=REPO, resume_from_hub=True)
    run.save(1)
    stock = hub.answer
    hub.answer = lambda request: None if request.route.endswith("commit/main-state") else stock(request)
    run.upload()
    run.upload()
    assert run.states() == [(1, "published")] and run.entry(1).state_pin.exists()


@pytest.mark.slow
def test_slow_exports_whose_commits_keep_failing_are_not_progress(rig, hub, monkeypatch):
    from onsave.pipeline import publish, uploads

    stock = publish.export
    monkeypatch.setattr(publish, "export", lambda *args, **options: (time.sleep(0.7), stock(*args, **options))[1])
    monkeypatch.setattr(uploads, "_LONGEST_BACKOFF", 0)
    (run := rig(hub_model_id=REPO)).save(1)
    hub.fail("commit", status=500)
    lane, beats = uploads.Uploads(run.ledger, run.settings, run.store), []
    for _ in range(5):
        lane.advance(run.ledger.read(), last_pass=False)
        beats.append(run.ledger.progress.read())
    assert hub.count("commit") == 5 and 0 < beats[0] < beats[2] == beats[4]


@pytest.mark.parametrize(("permissions", "usable"), [(["repo.content.read"], False), (["repo.write"], True)])
def test_a_fine_grained_token_must_be_able_to_write(out, hub, monkeypatch, permissions, usable):
    from huggingface_hub import HfApi

    token = {"role": "fineGrained", "fineGrained": {"scoped": [{"permissions": permissions}]}}
    monkeypatch.setattr(HfApi, "whoami", lambda *args, **options: {"name": "acme", "auth": {"accessToken": token}})
    assert ("read-only" not in errors(out, hub_model_id=REPO)) == usable


def test_settings_that_cannot_be_read_back_are_a_clear_error(rig, cli):
    run = rig()
    run.ledger.write_run(replace(run.ledger.read_run(), settings={"from_the_future": 1}))
    status, _, message = cli("sync", run.out)
    assert status == 1 and "from_the_future" in message and "upgrade" in message
