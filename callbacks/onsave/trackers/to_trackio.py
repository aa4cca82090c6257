"""Trackio: rows added to the training run's store.

`trackio.init` is not used: it would store this process's command as the run's, and `log` only warns when it fails.
"""

import hashlib
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from onsave.trackers.known import NoActiveRun, Where
from onsave.trackers.places import existing, without_credentials
from onsave.trackers.scores import Scores


def find(output_dir: Path | None) -> Where:
    trackio = sys.modules.get("trackio")
    if trackio is None or (run := trackio.context_vars.current_run.get()) is None:
        raise NoActiveRun
    where = {"project": run.project, "run": run.name, "run_id": run.id}
    if server := trackio.context_vars.current_server.get():  # a Space's id, or a URL
        return {**where, "server": without_credentials(server)}
    folder = trackio.utils.TRACKIO_DIR.resolve()
    folder.mkdir(parents=True, exist_ok=True)  # Trackio waits for its first row, and a score may come sooner
    return {**where, "folder": str(folder), "storage": trackio.utils.get_storage_mode()}


def write(where: Where, scores: list[Scores]) -> None:
    rows = [_row(where, item) for item in scores]
    if "server" in where:
        _send(where["server"], rows)
        return
    os.environ["TRACKIO_DIR"] = str(existing(where["folder"]))  # read once, at import
    from trackio import fragments

    records = [fragments.metric_record({**row, "timestamp": datetime.now(UTC).isoformat()}) for row in rows]
    if where["storage"] == "jsonl":  # Trackio's choice on network disks, where SQLite is unsafe with two writers
        fragments.FragmentWriter().write_local(records)
    else:
        fragments.import_records(records)


def _row(where: Where, scores: Scores) -> dict[str, Any]:
    row = {name: where[name] for name in ("project", "run", "run_id")}
    # Under the Trainer, Trackio's step counts calls of `log`, and people choose train/global_step as the axis.
    row |= {"step": scores.step, "metrics": {**scores.tagged(), "train/global_step": scores.step}}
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
