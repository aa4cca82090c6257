import json
import shutil
import sys
from dataclasses import replace

import pytest

from onsave.run.event_feed import EventFeed
from onsave.run.lock import lock, unlock
from onsave.run.startup import fetch_state
from onsave.worker import maintenance, notify
from onsave.worker.events import EventLane
from tests.support.commands import queue, recipe  # noqa: F401
from tests.support.runs import REPO, probe
from tests.support.waiting import gone, wait_until

# ruff: noqa: F811


def kinds(events, *only):
    return [(event["event"], event["step"]) for event in events if not only or event["event"] in only]


def recorder(path, then=""):
    return [sys.executable, "-S", "-c", f"import os, sys; open({str(path)!r}, 'a').write(sys.stdin.read())\n{then}"]


def heard(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_each_event_reaches_notify_once_and_in_order(rig, tmp_path):
    run = rig(benchmarks=[probe()], notify=recorder(calls := tmp_path / "calls"))
    run.save(1), run.save(2, last=True)
    run.score({1: 0.61})
    run.log_events()
    run.queue.end(run.queue.active()[0], "failed")
    run.dispatch()
    run.log_events(), run.log_events()
    assert kinds(heard(calls)) == [("published", 1), ("scored", 1), ("published", 2), ("failed", 2), ("finished", 2)]
    published, scored, _, failed, finished = heard(calls)
    wanted = {"format": 1, "event": "scored", "step": 1, "benchmark": "probe", "scores": {"m": 0.61}}
    assert wanted.items() <= scored.items() and scored["output_dir"] == str(run.out)
    assert (published["commit"], published["benchmarks"]) == (run.entry(1).commit, ["probe"])
    assert (failed["benchmark"], failed["error"], finished["failures"]) == ("probe", "as the test said", 1)


def test_a_run_that_is_being_extended_has_not_finished(rig):
    (run := rig()).save(1, last=True)
    run.upload()
    lock(run.out)
    assert not kinds(run.log_events(), "finished")
    unlock(run.out)
    assert kinds(run.log_events(), "finished")


def test_a_checkpoint_that_cannot_be_published_is_an_event(rig):
    (run := rig()).save(1, rotate=True)
    (run.entry(1).pin / "model.safetensors").unlink()
    run.upload()
    [event] = run.log_events()
    assert (event["event"], event["benchmark"]) == ("failed", None) and "model.safetensors" in event["error"]


def test_a_notify_that_is_added_later_hears_only_what_is_new(rig, tmp_path):
    (run := rig()).save(1)
    run.upload(), run.log_events()
    run.restart(1, notify=recorder(calls := tmp_path / "calls")).save(2)
    run.upload(), run.log_events()
    assert kinds(heard(calls)) == [("published", 2)]


@pytest.mark.parametrize("added_by", ["restart", "bench"])
def test_a_notify_that_is_added_to_a_run_without_a_log_hears_only_what_is_new(
    rig, cli, queue, recipe, tmp_path, added_by
):
    run, command = rig(benchmarks=[probe()]), recorder(calls := tmp_path / "calls")
    run.queue = queue
    run.save(1), run.save(2), run.save(3, last=True)
    run.score({1: 0.9, 2: 0.1}, m_stderr=0.02)  # as an earlier release does it: no event is logged
    queue.end(queue.active()[0], m=0.9)
    if added_by == "restart":
        run.restart(3, notify=command).dispatch()
        run.log_events()
    else:
        assert cli("bench", run.out, "--config", recipe(notify=command), "--wait")[0] == 0
    assert kinds(heard(calls)) == [("scored", 3), ("finished", 3)]


@pytest.mark.parametrize("has_older_records", [False, True])
def test_scores_from_the_repo_reach_neither_notify_nor_trackers(rig, hub, tmp_path, monkeypatch, has_older_records):
    keys = {"hub_model_id": REPO, "score_card": True, "resume_from_hub": True, "averages": {"mean": ["probe/m"]}}
    command, sent = recorder(calls := tmp_path / "calls"), []
    run = rig(**keys, callbacks=["push_to_hub_revision", "auto_resume"], benchmarks=[probe()], notify=command)
    older = run.copy_to(tmp_path / "older")
    run.save(1), run.save(2)
    run.score({1: 0.9, 2: 0.1}, m_stderr=0.02), run.upload()
    shutil.rmtree(run.out)
    if has_older_records:
        older.out.rename(run.out)
    fetch_state(run.ledger, run.settings)
    run.restart(2).save(3)
    run.score({3: 0.2}, m_stderr=0.02)
    assert ("scored", 1) in kinds(run.log_events())  # callbacks need the whole curve
    assert sorted(set(kinds(heard(calls)))) == [("published", 3), ("regressed", 3), ("scored", 3)]

    monkeypatch.setattr(maintenance, "deliver", lambda tracker, address, scores: sent.extend(scores))
    run.ledger.write_run(replace(run.ledger.read_run(), trackers={"wandb": {}}))
    run.maintain()
    assert [(scores.step, scores.benchmark) for scores in sent] == [(3, "probe"), (3, "averages")]


def test_a_failing_notify_is_tried_three_times_and_blocks_no_other_event(rig, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the token")
    run = rig(notify=recorder(calls := tmp_path / "calls", "sys.exit('no: ' + os.environ.get('HF_TOKEN', 'none'))"))
    run.save(1), run.save(2), run.upload()
    lane = EventLane(run.ledger, run.settings)
    for _ in range(5):
        lane.advance(run.ledger.read(), True)
    assert [event["step"] for event in heard(calls)] == [1, 2, 1, 2, 1, 2]
    run.restart(2, notify=recorder(calls)).log_events(), run.log_events()
    assert [event["step"] for event in heard(calls)][6:] == [1, 2]
    assert "status 1, and printed 'no: none'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_notify_that_hangs_is_ended_with_its_children(rig, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(notify, "TIME_LIMIT", 1)
    run = rig(notify=["sh", "-c", 'sleep 600 & echo $! >> "$0"; wait', str(pids := tmp_path / "pids")])
    run.save(1), run.save(2), run.upload(), run.log_events()
    [pid] = map(int, pids.read_text().split())
    wait_until(lambda: gone(pid), timeout=60)  # a killed process ends only when it next gets a core
    assert "has not been run for 1 more event" in capsys.readouterr().err


def test_a_line_that_a_crash_cut_off_is_written_again(rig):
    (run := rig()).save(1)
    run.upload(), run.log_events()
    log = run.ledger.root / "events.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    assert kinds(run.log_events()) == [("published", 1)]


@pytest.mark.parametrize(
    ("batches", "keys", "regressed"),
    [
        ([{1: 0.5, 2: 0.8, 3: 0.79, 4: 0.2}], {}, [(4, 2)]),
        ([{1: 0.2, 4: 0.2}, {2: 0.8}, {3: 0.8}], {}, [(4, 2)]),  # the best arrives late
        ([{3: 0.8, 4: 0.9}, {1: 0.1, 2: 0.2}], {}, []),  # a low score from before the best is no regression
        ([{1: 0.9, 2: 0.1, 3: 0.1, 4: 0.5}], {"best_branch": {"by": "probe/m", "mode": "min"}}, [(4, 2)]),
    ],
)
def test_regressed_means_significantly_worse_than_the_best_step_before(rig, batches, keys, regressed):
    run = rig(benchmarks=[probe()], **keys)
    for step in (1, 2, 3, 4):
        run.save(step)
    for scores in batches:
        run.score(scores, m_stderr=0.02)
        events = run.log_events()
    assert [(event["step"], event["best_step"]) for event in events if event["event"] == "regressed"] == regressed


def test_a_restart_hears_again_what_led_to_its_step_and_nothing_else(rig, capsys):
    run = rig(benchmarks=[probe()])
    for step in (1, 2, 3):
        run.save(step)
    run.score({1: 0.25})
    run.log_events()
    (feed := EventFeed(run.ledger)).begin(2)
    assert kinds(feed.earlier) == [("published", 1), ("scored", 1), ("published", 2)]
    feed.after_training = print
    capsys.readouterr()
    run.score({2: 0.5, 3: 0.75}, m_stderr=0.125)
    run.log_events(), feed.poll()
    assert kinds(feed.take()) == [("scored", 2)]
    assert capsys.readouterr().err == "onsave: step 2: probe/m 0.5 ± 0.12\n"
    for start, changes in [(0, {}), (2, {"benchmarks": [probe(before="'another definition'")]})]:
        (feed := EventFeed(run.restart(2, **changes).ledger)).begin(start)
        assert not kinds(feed.earlier, "scored")
