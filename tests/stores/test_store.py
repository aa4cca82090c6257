"""Every store keeps the same contract."""

import pytest

from onsave.stores.store import Store
from tests.support.rig import value_in
from tests.support.runs import REPO, branch


@pytest.fixture(params=[None, REPO])
def run(request, rig, hub):
    run = rig(hub_model_id=request.param)
    run.store.check_access()
    for value in (10, 20):
        run.save(1, value=value)
        run.upload()
    return run


def test_the_whole_protocol_is_there(run):
    members = {*Store.__annotations__, *(name for name in vars(Store) if not name.startswith("_"))}
    assert [name for name in members if not hasattr(run.store, name)] == []


def test_a_revision_can_be_downloaded_after_its_history_is_forgotten(run, tmp_path):
    run.store.forget_history(branch(1))
    run.store.download(branch(1), run.store.head(branch(1)).commit, ["model.safetensors"], tmp_path / "copy")
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["model.safetensors"]
    assert value_in((tmp_path / "copy" / "model.safetensors").read_bytes()) == 20


def test_a_store_knows_its_own_records(run, rig):
    place = run.entry(1).place
    assert run.store.holds(place) and not rig(hub_model_id="acme/other").store.holds(place)
    assert run.store.model_facts(branch(1), place.version)["dtype"] == "float32"
