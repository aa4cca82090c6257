import pytest
from hypothesis import given
from hypothesis import strategies as st

from onsave.base.errors import OnsaveError
from onsave.benchmarks.revision import Revision
from onsave.benchmarks.sizing import Layout, lay_out, size_for
from onsave.settings.jobs import ClusterSettings
from tests.support.benchmarks import job_for

NODE = {"gpus_per_node": 8, "gpu_memory": "80GB"}
HARNESS = {"name": "b", "harness": "lm-eval", "tasks": ["gsm8k"]}
COMMAND = {"name": "b", "command": ["true"]}


def model(billions, heads, shared=8, dtype="bfloat16"):
    facts = {"parameters": int(billions * 1e9), "attention_heads": heads, "key_value_heads": shared, "dtype": dtype}
    return Revision("acme/model", "c0ffee", 1, facts)


@pytest.mark.parametrize(
    ("revision", "layout"),
    [
        (model(1.5, 12, 2), Layout(split=1, copies=8)),
        (model(32, 40), Layout(split=2, copies=4)),
        (model(32, 40, dtype="float32"), Layout(split=4, copies=2)),
        (model(70, 64), Layout(split=4, copies=2)),
        (model(60, 18, 6), Layout(split=3, copies=2)),
        (model(130, 28, 4), Layout(split=4, copies=2)),  # tight, but 8 does not divide the heads, nor 7 the shared ones
        (model(235, 64, 4), Layout(split=8, copies=1)),
        (Revision("acme/unknown", "c0ffee", 1), Layout(split=1, copies=8)),
    ],
)
def test_a_model_is_split_as_little_as_it_fits(revision, layout):
    assert size_for(revision, ClusterSettings(**NODE)) == layout


def test_a_model_is_refused_only_when_it_is_known_not_to_fit():
    with pytest.raises(OnsaveError, match="810 GB of weights do not fit on 8 GPUs of 80 GB"):
        size_for(model(405, 128), ClusterSettings(**NODE))
    assert size_for(model(405, 128), ClusterSettings(gpus_per_node=8)) == Layout(split=8)


@given(st.floats(0, 500), st.integers(1, 16), st.integers(1, 8), st.integers(1, 16))
def test_the_split_always_divides_the_heads(billions, shared, group, gpus):
    layout = lay_out(model(billions, shared * group, shared), gpus, 80 * 10**9)
    assert shared * group % layout.split == 0
    assert gpus - layout.split < layout.gpus <= gpus


@pytest.mark.parametrize(
    ("entry", "cluster", "gpus"),
    [
        (HARNESS, NODE, 8),
        (COMMAND, NODE, 2),
        ({**COMMAND, "launcher": "torchrun"}, NODE, 8),
        ({**HARNESS, "resources": {"gpus": "3"}}, NODE, 3),
        ({**HARNESS, "resources": {"gpus": "0"}}, NODE, 0),
        ({**HARNESS, "resources": {"time": "2:00:00"}}, NODE, 8),
        (HARNESS, {"gpus_per_node": 0}, 0),
        (HARNESS, {}, 0),
    ],
)
def test_a_job_is_sized_unless_its_gpus_are_given(tmp_path, entry, cluster, gpus):
    resources = job_for(entry, tmp_path, model(32, 40), cluster).resources
    assert (resources.gpus, resources.time) == (gpus, entry.get("resources", {}).get("time"))
