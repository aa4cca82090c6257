"""Real training runs with onsave attached, and checks of what they published."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil

from tests.support import ranks
from tests.support.waiting import wait_until

REPO = "acme/model"
TEN_SAVES = {"max_steps": 10, "save_steps": 1, "save_total_limit": 1}

# Scores a revision by its step, and leaves what it was told beside its result.
_PROBE = """
import json, os, pathlib
result = pathlib.Path(os.environ["ONSAVE_RESULT"])
result.with_name("told.json").write_text(json.dumps({k: v for k, v in os.environ.items() if k != "HF_TOKEN"}))
step = int(os.environ["ONSAVE_STEP"])
result.write_text(json.dumps({"step": step, "peak": -abs(step - 3)}))
"""


def script(name, code, **more):
    return {"name": name, "command": [sys.executable, "-S", "-c", code], **more}


def probe(name="probe", before="", **more):
    return script(name, before + "\n" + _PROBE, **more)


def branch(step, prefix="main"):
    return f"{prefix}-step-{step:09d}"


def train(out, keys, arguments=None, *, kind="dense", events=None, resume=None):
    """Train, noting each step's weights in `truth/` beside `out`. `events` maps callback events to `f(step)`."""
    import torch
    from torch.distributed.tensor import DTensor
    from transformers import TrainerCallback

    from tests.support import tiny

    arguments = arguments or {}
    if arguments.get("fsdp"):
        ranks.fsdp_on_cpu()
    trainer = tiny.trainer(out, kind, **arguments)

    def note_truth(step):
        live = trainer.model.state_dict()
        assert any(isinstance(tensor, DTensor) for tensor in live.values()) == bool(arguments.get("fsdp"))
        whole = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in live.items()}
        if trainer.is_world_process_zero():
            truth_of(out).mkdir(parents=True, exist_ok=True)
            torch.save(whole, truth_of(out) / f"{step}.pt")

    for handlers in ({"on_train_begin": note_truth, "on_step_end": note_truth}, events or {}):
        methods = {name: _as_event(handler) for name, handler in handlers.items()}
        trainer.add_callback(type(f"Events{len(trainer.callback_handler.callbacks)}", (TrainerCallback,), methods))
    if keys is not None:
        import onsave

        onsave.attach(trainer, **keys)
    trainer.train(resume_from_checkpoint=resume and str(resume))


def _as_event(handler):
    def event(self, args, state, control, **kwargs):
        handler(state.global_step)

    return event


def start(out, keys, arguments=None, *, world=None, env=None, **options):
    return ranks.Ranks(train, out, keys, arguments, world=world, env=env, **options)


def run(*args, **options):
    """Train to the end in a process of its own, and return what it printed."""
    process = start(*args, **options)
    process.results()
    return process.output


def truth_of(out):
    return Path(out).with_name(Path(out).name + " truth")


def weights_at(out, step):
    import torch

    return torch.load(truth_of(out) / f"{step}.pt")


def same_weights(ours, theirs):
    import torch

    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def status(out):
    from onsave.report.status import as_json
    from onsave.scoring.collect import read_with_results

    return as_json(read_with_results(Path(out)))["checkpoints"]


def states(out):
    return [(checkpoint["step"], checkpoint["state"]) for checkpoint in status(out)]


def published(out):
    return {checkpoint["step"]: checkpoint for checkpoint in status(out) if checkpoint["state"] == "published"}


def told(job):
    return json.loads(Path(job["log"]).with_name("told.json").read_text())


def assert_right_revisions(out, steps):
    """Exactly these steps are published, and each loads with the weights that training had at that step."""
    from transformers import AutoModelForCausalLM

    assert list(published(out)) == list(steps), status(out)
    for step, found in published(out).items():
        where = {"revision": found["revision"]} if found["repo"] else {}
        model = AutoModelForCausalLM.from_pretrained(found["repo"] or found["path"], **where)
        assert same_weights(model.state_dict(), weights_at(out, step)), f"step {step}"


def assert_one_job_each(out, hub, slurm):
    """Each revision is one commit, and had one Slurm job, which was given that commit."""
    revisions = published(out)
    assert len([name for name in slurm.job_names() if "-probe-" in name]) == len(revisions)
    for step, found in revisions.items():
        history, job = hub.repos[REPO].history(found["revision"]), found["benchmarks"]["probe"]
        assert [commit.sha for commit in history[:-1]] == [found["commit"]]
        assert job["state"] == "done", job
        assert job["scores"]["step"] == step
        assert (told(job)["ONSAVE_MODEL"], told(job)["ONSAVE_REVISION"]) == (REPO, found["commit"])


def worker_of(out):
    def pid():
        note = Path(out, "_onsave", "worker.json")
        return note.exists() and json.loads(note.read_text()).get("pid")

    return psutil.Process(wait_until(pid))


def die(step=None):
    os.kill(os.getpid(), signal.SIGKILL)
