"""Real trackers that write only local files, and readers of those files."""

import json
import sqlite3
import struct
from contextlib import closing
from importlib.util import find_spec

from tests.support.needs import missing

ALL = ["tensorboard", "wandb", "mlflow", "trackio"]


def offline(folder):
    """The environment in which every tracker writes under `folder` and uses no network."""
    for name in ALL:
        if not find_spec(name):
            missing(f"{name} is not installed")
    return {
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "TRACKIO_DIR": f"{folder}/trackio",
        "TRACKIO_STORAGE_MODE": "sqlite",
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        **{f"WANDB__DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")},
        **{f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
    }


def tensorboard_curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def mlflow_curve(where, key):
    return _query(where, "SELECT step, value FROM metrics WHERE run_uuid = ? AND key = ? ORDER BY step", key)


def mlflow_status(where):
    return _query(where, "SELECT status, end_time FROM runs WHERE run_uuid = ?")[0]


def _query(where, sql, *parameters):
    with closing(sqlite3.connect(where["uri"].removeprefix("sqlite:///"))) as database:
        return database.execute(sql, (where["run_id"], *parameters)).fetchall()


def trackio_curve(where, key):
    with closing(sqlite3.connect(f"{where['folder']}/{where['project']}.db")) as database:
        rows = database.execute("SELECT step, metrics FROM metrics WHERE run_id = ?", (where["run_id"],)).fetchall()
    return sorted((step, json.loads(metrics)[key]) for step, metrics in rows if key in json.loads(metrics))


def wandb_records(folder, kind):
    """The records of one kind in an offline run. Its file is a LevelDB log, for which wandb has no Python reader."""
    from wandb.proto.wandb_internal_pb2 import Record

    block, header, whole, last = 32768, 7, 1, 4
    (file,) = folder.glob("*.wandb")
    content, at, parts, records = file.read_bytes(), header, b"", []
    while at + header <= len(content):
        if (left := block - at % block) < header:
            at += left
            continue
        _, length, position = struct.unpack_from("<IHB", content, at)
        parts += content[at + header : at + header + length]
        at += header + length
        if position in (whole, last):
            records.append(Record.FromString(parts))
            parts = b""
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def wandb_curve(folder, key, axis="benchmarks/step"):
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
        for history in wandb_records(folder, "history")
    ]
    return [(row[axis], row[key]) for row in rows if key in row]
