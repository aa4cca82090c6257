"""MLflow: adds metrics to the training run through `MlflowClient`, which does not change the run's status."""

import os
import re
import sys
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from onsave.trackers.tracker import NoActiveRun, RunAddress, Scores, require_path, without_credentials

_SQLITE = "sqlite:///"
_SERVICES = ("databricks", "databricks-uc", "uc")  # addresses that look like folders
_MAX_KEY_LENGTH = 250


def find(output_dir: Path | None) -> RunAddress:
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
    # As in MLflow, any scheme names a server or a plug-in, also without "//": SageMaker's address is "arn:aws:...".
    return None if urlsplit(uri).scheme or uri in _SERVICES else Path(uri).resolve()


def write(address: RunAddress, scores: list[Scores]) -> None:
    uri = address["uri"]
    if path := _local_path(uri):
        require_path(str(path))
    elif without_credentials(given := os.environ.get("MLFLOW_TRACKING_URI", "")) == uri:
        uri = given  # with the password, which onsave does not store
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
    import mlflow

    now = int(time.time() * 1000)
    metrics = [
        mlflow.entities.Metric(_valid_key(tag), value, now, item.step)
        for item in scores
        for tag, value in item.by_full_name().items()
    ]
    mlflow.MlflowClient(uri).log_batch(address["run_id"], metrics=metrics, synchronous=True)


def _valid_key(tag: str) -> str:
    """Replace characters that MLflow refuses, as in `pass@1`. One bad name would fail the batch on every retry."""
    parts = re.sub(r"[^\w./: -]", "_", tag)[:_MAX_KEY_LENGTH].split("/")
    return "/".join("_" if part in ("", ".", "..") else part for part in parts)[:_MAX_KEY_LENGTH].rstrip("/")
