import io
import json
import shutil
import time

import pytest
import torch

from onsave.stores.manifest import Digest
from tests.support import runs, tiny
from tests.support.hub import TOKEN
from tests.support.runs import REPO
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

KEYS = {"callbacks": ["push_to_hub_revision", "auto_resume"], "hub_model_id": REPO, "resume_from_hub": True}
STEPS = {"max_steps": 6, "save_steps": 2, "hub_token": TOKEN}


def state_of(hub):
    return json.loads(hub.read(REPO, "main-state")["onsave.json"])


@pytest.mark.parametrize(("world", "kind"), [(None, "dense"), (None, "lora"), (2, "dense")])
def test_a_killed_run_goes_on_from_an_empty_disk(out, hub, command, world, kind):
    arguments = {**STEPS, **(tiny.FSDP2 if world else {})}
    first = runs.start(
        out, KEYS, arguments, world=world, kind=kind, events={"on_step_begin": lambda s: s == 4 and time.sleep(600)}
    )
    wait_until(lambda: (out / "checkpoint-4").exists() and len(runs.published(out)) == 2)
    wait_until(lambda: state_of(hub)["step"] == 4 and not list(out.glob("_onsave/steps/*/*/state")))
    for process in (runs.worker_of(out), *first.processes):
        process.kill()
    first.join()
    shutil.rmtree(out)

    assert "resuming from" in runs.run(out, KEYS, arguments, world=world, kind=kind)
    runs.run(unbroken := out.with_name("unbroken"), None, arguments, world=world, kind=kind)
    assert runs.same_weights(runs.weights_at(out, 6), runs.weights_at(unbroken, 6))
    assert runs.states(out) == [(2, "published"), (4, "published"), (6, "published")]
    assert command("verify", out)[0] == 0
    assert state_of(hub)["step"] == 6 and len(hub.repos[REPO].history("main-state")) == 1
    assert not any("optimizer" in name for name in hub.read(REPO, runs.branch(6)))
    assert not any(TOKEN.encode() in content for content in hub.contents.values())


def test_a_state_from_before_a_rollback_is_not_fetched(out, hub):
    runs.run(out, KEYS, STEPS)
    shutil.rmtree(out / "checkpoint-4")
    before = hub.repos[REPO].find("main-state")
    runs.run(out, KEYS, {**STEPS, "max_steps": 4, "resume_from_checkpoint": str(out / "checkpoint-2")})
    hub.repos[REPO].branches["main-state"] = before  # as if the run had been killed before its new state was sent
    shutil.rmtree(out / "checkpoint-6")
    assert f"resuming from {out / 'checkpoint-4'}" in runs.run(out, KEYS, STEPS)


def test_a_state_that_cannot_be_trusted_or_reached_stops_the_start(out, hub, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    def refusal(changes, listed=True):
        hub.repos[REPO].branches["main-state"] = good
        manifest = state_of(hub)
        manifest["files"] |= {name: vars(Digest.of(content)) for name, content in changes.items() if listed}
        hub.write(REPO, "main-state", {**changes, "onsave.json": json.dumps(manifest).encode()})
        shutil.rmtree(out, ignore_errors=True)
        start = runs.start(out, KEYS, STEPS)
        assert start.join() == [1]
        assert not (out / "checkpoint-4").exists()
        return start.output

    runs.run(out, KEYS, {**STEPS, "max_steps": 2})
    good = hub.repos[REPO].find("main-state")
    assert "differs from its manifest" in refusal({"scheduler.pt": b"other"}, listed=False)
    assert not (out / "checkpoint-2").exists()
    assert "no valid manifest" in refusal({"../../escaped": b"x"})
    assert not list(tmp_path.rglob("escaped"))

    torch.save(Payload(), archive := io.BytesIO())
    stamp = json.loads(hub.contents[good.files["onsave-checkpoint.json"].sha256])
    stamp["files"]["optimizer.pt"] = len(archive.getvalue())
    assert "optimizer.pt" in refusal(
        {"optimizer.pt": archive.getvalue(), "onsave-checkpoint.json": json.dumps(stamp).encode()}
    )
    assert not (tmp_path / "ran").exists()

    hub.fail(status=503)
    assert "could not be asked" in refusal({})
