"""A run without a Trainer or a worker, whose every move a test makes itself. Its checkpoints are a few bytes."""

import copy
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from onsave.base.errors import warn_or_raise
from onsave.benchmarks.resolve import resolve_benchmarks
from onsave.checkpoints.pin import prepare_rewrite
from onsave.checkpoints.stamp import write_stamp
from onsave.checks.preflight import preflight
from onsave.intake.intake import Intake
from onsave.jobs.folder import JobStatus
from onsave.ledger.events import EventLog
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import RunRecord
from onsave.publish.lane import PublishLane
from onsave.run import startup
from onsave.scoring.dispatch import DispatchLane
from onsave.settings.jobs import ClusterSettings
from onsave.settings.parse import parse_settings
from onsave.stores.registry import open_store
from onsave.worker.events import EventLane
from onsave.worker.maintenance import MaintenanceLane


class Queue:
    """A scheduler whose jobs end when the test says so."""

    poll_interval = 0

    def __init__(self):
        self.submitted = []
        self.statuses = {}
        self.queries = 0

    def submit(self, job, secrets):
        self.submitted.append(job)
        self.statuses[job.name] = JobStatus(str(len(self.submitted)), "queued")
        return self.statuses[job.name].job_id

    def look_up(self, folders):
        self.queries += 1
        return {name: self.statuses[name] for name in folders if name in self.statuses}

    def cancel(self, job_id, folder):
        self.statuses[folder.name] = JobStatus(job_id, "cancelled")

    def hardware(self):
        return ClusterSettings()

    def active(self):
        return [job for job in self.submitted if job.name in self.statuses and not self.statuses[job.name].ended]

    def end(self, job, state="succeeded", **scores):
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / "result.json").write_text(json.dumps(scores))
        self.statuses[job.name] = JobStatus(self.statuses[job.name].job_id, state, "as the test said")


class Rig:
    def __init__(self, out, run_id="a" * 32, **keys):
        self.out, self.ledger, self.queue = out, Ledger(out), Queue()
        settings = parse_settings({"callbacks": "push_to_hub_revision", "scheduler": "local", **keys})
        self.settings = settings.model_copy(update={"benchmarks": resolve_benchmarks(settings, None)})
        record = RunRecord(run_id=run_id, settings=self.settings.stored(), cwd=str(Path.cwd()), output_dir=str(out))
        self.intake, self._keys = startup.write_run(self.ledger, record), keys
        self.store = open_store(self.settings, self.ledger)
        self._clock = itertools.count(1_700_000_000)

    def restart(self, step, **changes):
        """Start training again after this step, with the checks and the records of a real start."""
        self._keys = {**self._keys, **changes}
        settings = parse_settings({"callbacks": "push_to_hub_revision", "scheduler": "local", **self._keys})
        warn_or_raise(preflight(settings, self.out))
        self.settings, self.intake = startup.open_records(self.ledger, settings, step, None, {}, None, lambda: None)
        self.store = open_store(self.settings, self.ledger)
        return self

    def copy_to(self, folder):
        """As `cp -r` does it."""
        shutil.copytree(self.out, folder, symlinks=True, copy_function=shutil.copyfile)
        other = copy.copy(self)
        other.out, other.ledger, other.queue = folder, Ledger(folder), Queue()
        other.intake, other.store = Intake(other.ledger), open_store(self.settings, other.ledger)
        return other

    def write(self, step, value=None, rotate=False):
        """Write a checkpoint as the Trainer does: into the old files, if there are any."""
        folder = self.out / f"checkpoint-{step}"
        folder.mkdir(exist_ok=True)
        files = {
            "config.json": b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float32"}',
            "model.safetensors": save({"w": np.full(4, step if value is None else value, np.float32)}),
            "trainer_state.json": json.dumps({"global_step": step, "max_steps": 1000}).encode(),
        }
        for name, content in files.items():
            (folder / name).write_bytes(content)
            os.utime(folder / name, (now := next(self._clock), now))
        for other in self.out.glob("checkpoint-*") if rotate else ():
            if other != folder:
                shutil.rmtree(other)
        return folder

    def record(self, step, last=False):
        write_stamp(folder := self.out / f"checkpoint-{step}", step)
        return self.intake.add(folder, step, last=last)

    def save(self, step, value=None, rotate=False, last=False):
        prepare_rewrite(self.out / f"checkpoint-{step}")
        self.write(step, value, rotate)
        return self.record(step, last)

    def upload(self):
        PublishLane(self.ledger, self.settings, self.store).advance(self.ledger.read(), True)

    def dispatch(self):
        DispatchLane(self.ledger, lambda settings: self.queue).advance(self.ledger.read(), True)

    def maintain(self):
        MaintenanceLane(self.ledger, self.settings).advance(self.ledger.read(), True)

    def log_events(self):
        """Returns all that are in the log."""
        EventLane(self.ledger, self.settings).advance(self.ledger.read(), True)
        return [event for event, _ in EventLog(self.ledger).read_new()]

    def score(self, scores, **more):
        """Publish, and have the jobs of these steps end with these values of the metric `m`."""
        self.upload()
        self.dispatch()
        for job in self.queue.active():
            if (step := int(job.env["ONSAVE_STEP"])) in scores:
                self.queue.end(job, m=scores[step], **more)
        self.dispatch()

    def entry(self, step):
        return self.ledger.read().saves_at(step)[-1]

    def states(self):
        return [(entry.step, entry.state) for entry in self.ledger.read().saves]

    def local_value(self, step):
        return value_in((self.ledger.revisions / self.settings.branch(step) / "model.safetensors").read_bytes())


def value_in(weights):
    return int(load(weights)["w"][0])
