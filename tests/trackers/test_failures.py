"""Whatever a tracker does, the caller gets at most a warning or an OnsaveError."""

import subprocess
import sys
from pathlib import Path

import pytest

from onsave.base.errors import OnsaveError
from onsave.trackers.delivery import deliver, locate
from onsave.trackers.tracker import Scores
from tests.support import ranks, trackers
from tests.support.waiting import gone, wait_until

SCORES = [Scores(2, "dates", {"acc": 0.5})]
REMOTE = {"uri": "postgresql://127.0.0.1:9/runs", "run_id": "1"}


@pytest.fixture
def broken_mlflow(tmp_path, monkeypatch):
    """Replace MLflow with a module that has the given code."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return (tmp_path / "mlflow.py").write_text


def test_importing_loads_no_tracker():
    heavy = [*trackers.ALL, "torch", "pydantic"]
    code = f"import sys, onsave.trackers.delivery; assert not sys.modules.keys() & {heavy}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", trackers.ALL)
def test_a_tracker_with_no_run_is_a_warning(name, capsys):
    assert locate([name, "comet_ml"], None) == {}
    assert f"will not be sent to {name}: it has no active run" in capsys.readouterr().err


def test_all_means_those_that_are_active(capsys):
    assert locate(["all"], None) == {}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os; os.kill(os.getpid(), 9)", "ended by signal 9"),
        ("import os; os._exit(1)", "failed silently"),
        ("raise RuntimeError('out of\\nquota')", "RuntimeError: out of quota"),
        ("import a_missing_part", "No module named 'a_missing_part'. Install it"),
    ],
)
def test_a_crash_is_an_error_with_the_reason(broken_mlflow, code, reason):
    broken_mlflow(code)
    with pytest.raises(OnsaveError, match=f"scores did not reach mlflow: .*{reason}"):
        deliver("mlflow", REMOTE, SCORES)


def test_an_error_shows_no_password(broken_mlflow):
    broken_mlflow("raise OSError('cannot reach postgresql://me:hunter2@127.0.0.1:9/runs')")
    with pytest.raises(OnsaveError, match=r"cannot reach postgresql://127\.0\.0\.1:9/runs"):
        deliver("mlflow", REMOTE, SCORES)


@pytest.mark.slow
def test_a_tracker_that_hangs_is_ended_with_its_helpers(broken_mlflow, tmp_path):
    helper = tmp_path / "helper"
    broken_mlflow(
        "import pathlib, subprocess\n"
        "child = subprocess.Popen(['sleep', '600'])\n"
        f"pathlib.Path({str(helper)!r}).write_text(str(child.pid))\n"
        "child.wait()"
    )
    for timeout in (1, 5, 30):  # on a busy machine the first may end before the helper starts
        with pytest.raises(OnsaveError, match=f"no answer in {timeout} s"):
            deliver("mlflow", REMOTE, SCORES, timeout=timeout)
        if helper.exists():
            break
    wait_until(lambda: gone(int(helper.read_text())), timeout=30)


@pytest.mark.parametrize("name", trackers.ALL)
def test_a_missing_local_store_is_not_created(tmp_path, name):
    absent = tmp_path / "gone"
    where = {
        "tensorboard": {"folder": str(absent)},
        "mlflow": {"uri": f"sqlite:///{absent}", "run_id": "1"},
        "trackio": {"folder": str(absent), "project": "p", "run": "r", "run_id": "1", "storage": "sqlite"},
        "wandb": {"offline_folder": f"{absent}/offline-run-1", "id": "1", "base_url": "http://127.0.0.1:9"},
    }
    with pytest.raises(OnsaveError, match="does not exist"):
        deliver(name, where[name], SCORES)
    assert not absent.exists()


def test_an_unknown_tracker_is_an_error():
    with pytest.raises(OnsaveError, match='unknown tracker "aim"'):
        deliver("aim", {}, SCORES)


def start_runs_by_hand():
    import mlflow
    import trackio
    from torch.utils.tensorboard import SummaryWriter

    SummaryWriter("closed").close()
    with SummaryWriter("board"), mlflow.start_run():
        trackio.init("loop")
        where = locate(["tensorboard", "mlflow", "trackio"], None)
        trackio.finish()
        uri = mlflow.get_tracking_uri()
        mlflow.set_tracking_uri("https://me:hunter2@127.0.0.1:9/runs?token=secret")
        with_password = locate(["mlflow"], None)
        mlflow.set_tracking_uri(uri)
    return where, with_password


@pytest.mark.slow
def test_a_raw_loop_with_plain_file_stores(tmp_path, monkeypatch):
    for name, value in trackers.offline(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    env = {"MLFLOW_TRACKING_URI": "my runs", "MLFLOW_ALLOW_FILE_STORE": "true", "TRACKIO_STORAGE_MODE": "jsonl"}
    ((where, with_password),) = ranks.run(start_runs_by_hand, env=env)
    assert with_password["mlflow"]["uri"] == "https://127.0.0.1:9/runs"
    assert Path(where["tensorboard"]["folder"]) == tmp_path / "board"

    monkeypatch.chdir("/")
    for name in ("mlflow", "trackio"):
        deliver(name, where[name], SCORES)
    (metric,) = tmp_path.glob("my runs/*/*/metrics/benchmarks/dates/acc")
    assert metric.read_text().split()[1:] == ["0.5", "2"]
    assert any('"benchmarks/dates/acc":0.5' in file.read_text() for file in tmp_path.glob("trackio/**/*.jsonl"))
