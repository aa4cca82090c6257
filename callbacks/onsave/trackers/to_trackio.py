"""Trackio: adds rows to the training run's store.

`trackio.init` is not used: it would store this process's command as the run's, and `log` only warns when it fails.
"""

import hashlib
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from onsave.trackers.tracker import NoActiveRun, RunAddress, Scores, require_path, without_credentials


def find(output_dir: Path | None) -> RunAddress:
    trackio = sys.modules.get("trackio")
    if trackio is None or (run := trackio.context_vars.current_run.get()) is None:
        raise NoActiveRun
    address = {"project": run.project, "run": run.name, "run_id": run.id}
    if server := trackio.context_vars.current_server.get():  # a Space's id, or a URL
        return {**address, "server": without_credentials(server)}
    folder = trackio.utils.TRACKIO_DIR.resolve()
    folder.mkdir(parents=True, exist_ok=True)  # Trackio creates it at the first log, and a score may come sooner
    return {**address, "folder": str(folder), "storage": trackio.utils.get_storage_mode()}


def write(address: RunAddress, scores: list[Scores]) -> None:
    rows = [_row(address, item) for item in scores]
    if "server" in address:
        _send(address["server"], rows)
        return
    os.environ["TRACKIO_DIR"] = str(require_path(address["folder"]))  # read once, at import
    from trackio import fragments

    records = [fragments.metric_record({**row, "timestamp": datetime.now(UTC).isoformat()}) for row in rows]
    if address["storage"] == "jsonl":  # Trackio's choice on network disks, where SQLite is unsafe with two writers
        fragments.FragmentWriter().write_local(records)
    else:
        fragments.import_records(records)


def _row(address: RunAddress, scores: Scores) -> dict[str, Any]:
    row = {name: address[name] for name in ("project", "run", "run_id")}
    # Under the Trainer, Trackio's step counts calls of `log`, so users plot against train/global_step.
    row |= {"step": scores.step, "metrics": {**scores.by_full_name(), "train/global_step": scores.step}}
    # Trackio ignores an id that it has seen, so a retry adds nothing.
    return {**row, "log_id": hashlib.sha256(json.dumps(row, sort_keys=True).encode()).hexdigest()[:32]}


def _send(server: str, rows: list[dict[str, Any]]) -> None:
    from huggingface_hub import get_token
    from trackio.remote_client import RemoteClient

    if "://" not in server:
        hub_token = get_token()
        RemoteClient(server, hf_token=hub_token).predict(api_name="/bulk_log", logs=rows, hf_token=hub_token)
        return
    given = os.environ.get("TRACKIO_SERVER_URL", "")  # it may hold the write token
    url = given if without_credentials(given).rstrip("/") == server.rstrip("/") else server
    client = RemoteClient(url, write_token=os.environ.get("TRACKIO_WRITE_TOKEN"))
    client.predict(api_name="/bulk_log", logs=rows, hf_token=None)
