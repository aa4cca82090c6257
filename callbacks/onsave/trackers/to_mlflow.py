"""MLflow: metrics added to the training run by a client, which leaves the run's status alone."""

import os
import re
import sys
import time
from pathlib import Path
from urllib.parse import unquote

from onsave.trackers.known import NoActiveRun, Where
from onsave.trackers.places import existing, without_credentials
from onsave.trackers.scores import Scores

_SQLITE = "sqlite:///"
_LONGEST_KEY = 250


def find(output_dir: Path | None) -> Where:
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or (run := mlflow.active_run()) is None:
        raise NoActiveRun
    uri = without_credentials(mlflow.get_tracking_uri())
    if path := _local_path(uri):  # it may be relative to where training was started
        uri = f"{_SQLITE}{path}" if uri.startswith(_SQLITE) else path.as_uri()
    return {"uri": uri, "run_id": run.info.run_id}


def _local_path(uri: str) -> Path | None:
    if uri.startswith(_SQLITE):
        return Path(unquote(uri.removeprefix(_SQLITE))).resolve()
    if uri.startswith("file:"):
        return Path(unquote(re.sub(r"^file:(//)?", "", uri))).resolve()
    return None if "://" in uri or uri.startswith("databricks") else Path(uri).resolve()


def write(where: Where, scores: list[Scores]) -> None:
    uri = where["uri"]
    if path := _local_path(uri):
        existing(str(path))
    elif without_credentials(given := os.environ.get("MLFLOW_TRACKING_URI", "")) == uri:
        uri = given  # with the password, which is not on record
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
    import mlflow

    now = int(time.time() * 1000)
    metrics = [
        mlflow.entities.Metric(_key(tag), value, now, item.step)
        for item in scores
        for tag, value in item.tagged().items()
    ]
    mlflow.MlflowClient(uri).log_batch(where["run_id"], metrics=metrics, synchronous=True)


def _key(tag: str) -> str:
    """One name that MLflow refuses, such as `pass@1`, would fail the whole batch for good."""
    parts = re.sub(r"[^\w./: -]", "_", tag)[:_LONGEST_KEY].split("/")
    return "/".join("_" if part in ("", ".", "..") else part for part in parts)[:_LONGEST_KEY].rstrip("/")
