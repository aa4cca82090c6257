"""The pipeline is killed at each of its side effects, in any order and with rollbacks, and the promises hold."""

import itertools
import os
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from huggingface_hub import HfApi
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onsave.checkpoints.pin import prepare_rewrite
from onsave.pipeline.intake import Intake
from onsave.pipeline.verify import verify_revisions
from tests.support.rig import Queue, Rig, value_in
from tests.support.runs import probe

pytestmark = pytest.mark.slow

SIDE_EFFECTS = [
    *((os, name) for name in ("replace", "rename", "link", "unlink", "rmdir")),
    *((Queue, name) for name in ("submit", "cancel")),
    *((HfApi, name) for name in ("create_repo", "create_branch", "preupload_lfs_files", "create_commit")),
]
_repos = itertools.count()


class Killed(BaseException):
    pass


@contextmanager
def killed_after(count):
    """After `count` side effects nothing more happens, as after `kill -9`: no clean-up gets to run."""
    happened = []

    def mortal(effect):
        def call(*args, **kwargs):
            if len(happened) >= count:
                raise Killed
            result = effect(*args, **kwargs)
            happened.append(effect)
            return result

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(os, "fsync", lambda descriptor: None)
        for owner, name in SIDE_EFFECTS:
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        yield happened


class World:
    def __init__(self, folder, hub):
        self.hub, self.repo = hub, hub and f"acme/m{next(_repos)}"
        self.rig = Rig(Path(folder), hub_model_id=self.repo, benchmarks=[probe()])
        self.truth = {}  # step -> the value that it was last trained to
        self.values = itertools.count(100)

    def do(self, action, count=10**6):
        """Returns how many side effects it had."""
        rig = self.rig
        if isinstance(action, int):  # train this step; a step that was trained before is a rollback
            with killed_after(10**6):
                Intake(rig.ledger).adopt()  # as each start does
                prepare_rewrite(rig.out / f"checkpoint-{action}")
            self.truth[action] = next(self.values)
            rig.write(action, self.truth[action], rotate=True)
        with killed_after(count) as happened:
            if isinstance(action, int):
                rig.record(action)
            elif action == "run jobs":
                self.run_jobs()
            else:
                getattr(rig, action)()
        return len(happened)

    def value_at(self, model, commit):
        if self.hub:
            return value_in(self.hub.read(model, commit)["model.safetensors"])
        return value_in(Path(model, "model.safetensors").read_bytes())

    def run_jobs(self):
        for job in self.rig.queue.active():
            with suppress(FileNotFoundError):  # a local revision that is being replaced
                self.rig.queue.end(job, value=self.value_at(job.env["ONSAVE_MODEL"], job.env["ONSAVE_REVISION"]))

    def sync_and_check(self):
        rig = self.rig
        with killed_after(10**6):
            Intake(rig.ledger).adopt()
        for action in ("upload", "dispatch", "run jobs", "dispatch"):
            self.do(action)
        view = rig.ledger.read()
        assert not view.damaged
        assert {entry.step: entry.state for entry in view.current} == dict.fromkeys(self.truth, "published")
        for entry in view.current:
            assert self.value_at(self.repo or view.path_of(entry), entry.save.revision) == self.truth[entry.step]
            assert entry.jobs["probe"].scores == {"value": self.truth[entry.step]}
            assert entry.jobs["probe"].commit == entry.push.commit
        assert [differences for _, differences in verify_revisions(rig.ledger, view.current) if differences] == []
        assert max(Counter(job.folder.parent for job in rig.queue.submitted).values(), default=1) == 1
        assert not rig.queue.active()
        assert not list(rig.ledger.steps.rglob("*.safetensors"))
        if self.hub and self.truth:
            commits = self.hub.repos[self.repo].commits.values()
            saves = [commit.files["onsave.json"] for commit in commits if "onsave.json" in commit.files]
            assert len(saves) == len(set(saves))


@pytest.fixture(params=["local", "hub"])
def store(request):
    return request.getfixturevalue("hub") if request.param == "hub" else None


def test_a_kill_at_every_side_effect_of_a_run_with_a_rollback(store, tmp_path):
    story = [1, "upload", "dispatch", 2, 1, "upload", "dispatch", "run jobs", "dispatch"]
    rehearsal = World(tmp_path / "rehearsal", store)
    effects = [rehearsal.do(action) for action in story]
    assert sum(effects) > 50
    for place, total in enumerate(effects):
        for count in range(total):
            world = World(tmp_path / f"{place}-{count}", store)
            for action in story[:place]:
                world.do(action)
            assert world.do(story[place], count) <= count + 1
            world.sync_and_check()


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.integers(1, 3) | st.sampled_from(["upload", "dispatch", "run jobs"]),
            st.integers(0, 25) | st.just(10**6),
        ),
        min_size=4,
        max_size=14,
    )
)
def test_kills_in_any_order(store, story):
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder, store)
        for action, count in story:
            world.do(action, count)
        world.sync_and_check()
