"""Versions and plug-ins of the trackers other than those installed here."""

import pytest

from onsave.trackers.delivery import deliver, locate
from onsave.trackers.tracker import Scores
from tests.support import ranks, trackers

pytestmark = pytest.mark.slow
SCORES = [Scores(2, "dates", {"acc": 0.5})]
ARN = "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/runs"

# Makes the installed wandb refuse the settings that 0.26 lacks, as 0.26 does.
OLDER_WANDB = """
import wandb

class Settings:
    model_fields = {name for name in wandb.Settings.model_fields if not name.startswith("finish_timeout")}

    def __new__(cls, stock=wandb.Settings, **given):
        if extra := given.keys() - cls.model_fields:
            raise ValueError(f"Extra inputs are not permitted: {extra}")
        return stock(**given)

wandb.Settings = Settings
"""
# Registers the scheme `arn`, as the package sagemaker-mlflow does, but keeps the runs in a folder.
PLUGIN = """
from pathlib import Path
from mlflow.store.tracking.file_store import FileStore

def store(store_uri, artifact_uri):
    return FileStore(str(Path(__file__).parent / "server"))
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name, value in trackers.offline(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_a_wandb_without_finish_timeout_gets_its_scores(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OLDER_WANDB)
    where = dict.fromkeys(("entity", "project", "group")) | {"id": "1", "name": "run", "base_url": "http://127.0.0.1:9"}
    deliver("wandb", where | {"offline_folder": str(tmp_path / "offline-run-1")}, SCORES)
    assert trackers.wandb_curve(tmp_path / "offline-run-1-benchmarks", "benchmarks/dates/acc") == [(2, 0.5)]


def start_a_run(plugin_folder):
    import sys

    sys.path.insert(0, plugin_folder)
    import mlflow

    with mlflow.start_run():
        return locate(["mlflow"], None)["mlflow"]


def test_a_sagemaker_address_is_not_a_folder(tmp_path):
    (tmp_path / "arn_plugin.py").write_text(PLUGIN)
    (package := tmp_path / "arn_plugin-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: arn_plugin\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[mlflow.tracking_store]\narn = arn_plugin:store\n")
    env = {"MLFLOW_TRACKING_URI": ARN, "MLFLOW_ALLOW_FILE_STORE": "true"}
    (where,) = ranks.run(lambda: start_a_run(str(tmp_path)), env=env)
    assert where["uri"] == ARN
    deliver("mlflow", where, SCORES)
    (metric,) = tmp_path.glob("server/*/*/metrics/benchmarks/dates/acc")
    assert metric.read_text().split()[1:] == ["0.5", "2"]
