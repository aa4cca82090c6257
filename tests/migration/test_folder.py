"""`format_1/` is a run as format 1 stores it. It must open in every later version, so never write it anew."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from onsave.intake.intake import Intake
from onsave.ledger.ledger import Ledger
from onsave.migration import processes
from onsave.migration.folder import migrate
from tests.support import runs
from tests.support.checkpoints import write_checkpoint
from tests.support.releases import RELEASES, snapshot, source_of, start_command
from tests.support.rig import value_in
from tests.support.runs import probe
from tests.support.waiting import wait_until


class Killed(BaseException):
    pass


@pytest.fixture
def old(out):
    return Path(shutil.copytree(Path(__file__).with_name("format_1"), out))


def shown(out):
    return json.dumps(runs.status(out)).replace(str(out), "")


@pytest.mark.slow
def test_a_run_in_format_1_is_read_and_finished(old, out, command):
    assert runs.states(out) == [(1, "superseded"), (1, "published"), (2, "pending"), (3, "pending")]

    assert command("sync", out, "--wait")[0] == 0
    assert command("verify", out)[0] == 0
    revisions = runs.published(out).values()
    assert [value_in(Path(found["path"], "model.safetensors").read_bytes()) for found in revisions] == [11, 2, 3]
    assert [found["benchmarks"]["mine"]["scores"]["m"] for found in revisions] == [0.5, 2, 3]


@pytest.mark.parametrize(
    "arguments", [["status"], ["report"], ["logs"], ["verify"], ["bench", "--dry-run"], ["compare", "."]]
)
def test_a_command_that_only_reads_writes_nothing(old, cli, arguments, monkeypatch):
    monkeypatch.chdir(old)
    before = snapshot(old)
    status, _, message = cli(arguments[0], old, *arguments[1:])
    assert status in (0, 3) and snapshot(old) == before, message


def test_a_migration_that_is_killed_at_any_point_shows_the_same_and_can_be_repeated(old, tmp_path):
    expected, whole = shown(old), Path(shutil.copytree(old, tmp_path / "whole"))
    migrate(Ledger(whole))
    assert shown(whole) == expected and not list(whole.rglob("push.json")) + list(whole.rglob("job-*.json"))
    for count in range(1000):
        folder, effects = Path(shutil.copytree(old, tmp_path / str(count))), []
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            for name in ("replace", "unlink"):
                patch.setattr(os, name, killing_after(count, getattr(os, name), effects))
            migrate(Ledger(folder))
        assert shown(folder) == expected
        (folder / "_onsave" / processes.MIGRATION_LEASE).unlink(missing_ok=True)  # it would expire
        migrate(Ledger(folder))
        assert shown(folder) == expected and records_in(folder) == records_in(whole)
        if len(effects) < count:
            break
    assert 20 < count < 999


def killing_after(count, effect, effects):
    def call(*args, **kwargs):
        if len(effects) >= count:
            raise Killed
        effects.append(effect)
        return effect(*args, **kwargs)

    return call


def records_in(folder):
    files = (path for path in folder.rglob("*.json") if not path.name.startswith("_tmp-"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_the_scores_are_kept_if_the_runs_record_was_moved_aside(old):
    (old / "_onsave" / "run.json").unlink()
    migrate(ledger := Ledger(old))
    assert ledger.read().current[0].score("mine/m") == 0.5 and ledger.read_run().run_id.startswith("9f2c41d0")


def test_a_damaged_record_is_named_and_costs_no_other(old, cli):
    next(old.glob("_onsave/steps/000000002/*/save.json")).write_text('{"format": 1, "step": "x"}')
    assert "save.json is damaged" in cli("status", old)[2]
    migrate(ledger := Ledger(old))
    Intake(ledger).adopt()
    assert runs.states(old) == [(1, "superseded"), (1, "published"), (2, "pending"), (3, "pending")]


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_it_is_refused_while_a_command_of_the_earlier_release_works(release, command, tmp_path):
    source, gate, out = source_of(release, tmp_path), tmp_path / "gate", tmp_path / "old"
    shutil.copytree(Path(__file__).with_name("format_1"), out)
    hold = probe("mine", f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.1)")
    (recipe := tmp_path / "recipe.yaml").write_text(
        json.dumps({"benchmarks": [hold], "onsave": {"scheduler": "local"}})
    )
    with start_command(source, "bench", out, "--config", recipe, "--wait") as earlier:
        try:
            wait_until(lambda: list(out.glob("_onsave/steps/*/*/jobs/*/started.json")))
            status, message = command("sync", out)
            assert status == 2 and "an earlier onsave is still working" in message and "stop it" in message
            assert command("status", out)[0] == 0
        finally:
            gate.touch()
    assert earlier.returncode == 0 and command("sync", out, "--wait")[0] == 0
    assert [found["benchmarks"]["mine"]["state"] for found in runs.published(out).values()] == ["done"] * 3
    assert runs.published(out)[1]["benchmarks"]["mine"]["scores"]["step"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("moved", ["not", "before the upgrade", "after the upgrade"])
def test_a_run_that_was_scored_by_the_earlier_release_starts_nothing_again(tmp_path, command, moved):
    out, heard, calls = tmp_path / "run", tmp_path / "heard", tmp_path / "calls"
    for step in (10, 20, 30):
        write_checkpoint(out, step)
    line = json.dumps({"id": 1, "scores": {"step": 1}})
    answers = f"import os; open(os.environ['ONSAVE_ITEMS'], 'w').write({line!r})"
    benchmark = probe(before=f"open({str(calls)!r}, 'a').write('x')\n{answers}")
    block = {"scheduler": "local", "notify": [sys.executable, "-c", f"open({str(heard)!r}, 'a').write('x')"]}
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({"benchmarks": [benchmark], "onsave": block}))
    assert start_command(source_of("b0ffbce", tmp_path), "bench", out, "--config", recipe, "--wait").wait() == 0
    shutil.rmtree(out / "checkpoint-20")
    before, events = shown(out), heard.read_text()
    if moved == "after the upgrade":
        assert command("sync", out)[0] == 0
    if moved != "not":
        subprocess.run(["cp", "-r", out, tmp_path / "moved"], check=True)
        shutil.rmtree(out)
        out = tmp_path / "moved"
    assert command("bench", out, "--config", recipe, "--wait")[0] == command("verify", out)[0] == 0
    assert (shown(out), calls.read_text(), heard.read_text()) == (before, "xxx", events)

    write_checkpoint(out, 40)  # its score ranks with the old ones
    assert command("bench", out, "--wait")[0] == 0
    assert [save.score("probe/step") for save in Ledger(out).read().curve] == [10, 20, 30, 40]
