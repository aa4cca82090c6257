"""The Hub client's failures become the same errors of ours, whichever HTTP library it uses."""

import pytest

from onsave.stores.store import StoreRefused, StoreUnavailable
from tests.support import ranks
from tests.support.hub import TOKEN
from tests.support.runs import REPO

pytestmark = pytest.mark.stacks


@pytest.fixture
def store(rig, hub):
    return rig(hub_model_id=REPO).store


@pytest.mark.parametrize(
    ("fault", "message"), [({"drop": "before"}, "no answer from the Hub"), ({"status": 503}, "503 from the Hub")]
)
def test_an_outage_is_retried(store, hub, fault, message):
    hub.fail("refs", **fault)
    with pytest.raises(StoreUnavailable, match=message):
        store.branches()


@pytest.mark.parametrize(("remaining", "wait"), [(0, 44), (10, 0)])
def test_a_rate_limit_says_how_long_to_wait(store, hub, remaining, wait):
    hub.fail("refs", status=429, headers={"RateLimit": f'"api";r={remaining};t=44'})
    with pytest.raises(StoreUnavailable) as raised:
        store.branches()
    assert raised.value.retry_after == wait


def test_a_rejected_token_is_refused(store, hub):
    hub.tokens.clear()
    with pytest.raises(StoreRefused, match="rejected the token"):
        store.check_access()


def test_a_token_that_may_write_only_elsewhere_is_refused(store, hub):
    hub.write(REPO, "main", {})
    store.check_access()
    hub.tokens[TOKEN] = {REPO: ["repo.content.read"], "acme/other": ["repo.write"]}
    with pytest.raises(StoreRefused, match="denied access"):
        store.check_access()


def test_a_hub_that_does_not_answer_times_out(rig, hub):
    def call():  # in a process of its own, because the timeout is the whole process's
        store = rig(hub_model_id=REPO, hub_timeout=1).store
        store.set_timeouts()
        with pytest.raises(StoreUnavailable, match="Timeout"):
            store.branches()

    hub.fail("refs", freeze=True)
    ranks.run(call)
