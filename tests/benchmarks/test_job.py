import json
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onsave.base.errors import OnsaveError
from onsave.benchmarks.job import GpuLayout, JobInput, choose_layout, for_trial, layout_on_node
from onsave.benchmarks.revision import Revision
from onsave.scores.result import read_result
from onsave.settings.jobs import ClusterSettings
from tests.support.benchmarks import REVISION, job_for, resolved, run

NODE = {"gpus_per_node": 8, "gpu_memory": "80GB"}
HARNESS = {"name": "b", "harness": "lm-eval", "tasks": ["gsm8k"]}
COMMAND = {"name": "b", "command": ["true"]}


def test_a_command_gets_the_revision_and_its_text_unchanged(tmp_path):
    prompt = 'Say "hi"\n#SBATCH --nodes=9\n$(touch ran) é'
    script = "import json, os; print(json.dumps(dict(os.environ))); open(os.environ['ONSAVE_RESULT'], 'w').write(%r)"
    job = job_for({**COMMAND, "command": [sys.executable, "-c", script % '{"a": 1}']}, tmp_path, system_prompt=prompt)
    assert list(tmp_path.iterdir()) == []
    env = json.loads(run(job))
    values = [env[f"ONSAVE_{name}"] for name in ("MODEL", "REVISION", "STEP", "SYSTEM_PROMPT")]
    assert values == ["acme/model", "c0ffee", "40", prompt]
    assert read_result(job.folder).scores == {"a": 1}


def test_the_models_folder_is_looked_up_when_the_job_starts(tmp_path):
    (folder := tmp_path / "an export").mkdir()
    revision = replace(REVISION, path=folder)
    program = job_for({**COMMAND, "command": ["sh", "-c", 'echo "[$ONSAVE_MODEL_DIR]"']}, tmp_path, revision)
    harness = job_for(HARNESS, tmp_path, revision)
    assert (run(program), JobInput.from_env(harness.env).revision.path) == (f"[{folder}]\n", folder)
    folder.rmdir()
    assert (run(program), JobInput.from_env(harness.env).revision.path) == ("[]\n", None)
    assert 'could not start "absent"' in run(job_for({**COMMAND, "command": ["absent"]}, tmp_path, revision), 127)


def test_a_local_revision_is_its_own_folder_also_in_an_older_job_script(tmp_path):
    env = dict(job_for(HARNESS, tmp_path, Revision(str(tmp_path), "", 1)).env)
    assert env.pop("ONSAVE_MODEL_DIR") == str(tmp_path)
    assert JobInput.from_env(env).revision.path == tmp_path


def test_a_trial_is_small():
    entries = resolved("aime24", {**HARNESS, "limit": 1}, {**COMMAND, "name": "c"})
    sampled, plain, program = map(for_trial, entries)
    assert [(entry.limit, entry.samples) for entry in (sampled, plain)] == [(2, 2), (1, None)]
    assert program == entries[2]


def test_a_job_starts_no_more_threads_than_it_has_cpus(tmp_path):
    assert job_for({**COMMAND, "resources": {"cpus": 3}}, tmp_path).env["OMP_NUM_THREADS"] == "3"
    assert "OMP_NUM_THREADS" not in job_for(COMMAND, tmp_path).env


def model(billions, heads, kv_heads=8, dtype="bfloat16"):
    facts = {"parameters": int(billions * 1e9), "attention_heads": heads, "key_value_heads": kv_heads, "dtype": dtype}
    return Revision("acme/model", "c0ffee", 1, facts)


@pytest.mark.parametrize(
    ("revision", "layout"),
    [
        (model(1.5, 12, 2), GpuLayout(split=1, copies=8)),
        (model(32, 40), GpuLayout(split=2, copies=4)),
        (model(32, 40, dtype="float32"), GpuLayout(split=4, copies=2)),
        (model(70, 64), GpuLayout(split=4, copies=2)),
        (model(60, 18, 6), GpuLayout(split=3, copies=2)),
        (
            model(130, 28, 4),
            GpuLayout(split=4, copies=2),
        ),  # over 60%, but 8 does not divide the heads, nor 7 the key-value heads
        (model(235, 64, 4), GpuLayout(split=8, copies=1)),
        (Revision("acme/unknown", "c0ffee", 1), GpuLayout(split=1, copies=8)),
    ],
)
def test_a_model_is_split_over_as_few_gpus_as_possible(revision, layout):
    assert layout_on_node(revision, ClusterSettings(**NODE)) == layout


def test_a_model_is_refused_only_when_it_is_known_not_to_fit():
    with pytest.raises(OnsaveError, match="810 GB of weights do not fit on 8 GPUs of 80 GB"):
        layout_on_node(model(405, 128), ClusterSettings(**NODE))
    assert layout_on_node(model(405, 128), ClusterSettings(gpus_per_node=8)) == GpuLayout(split=8)


@given(st.floats(0, 500), st.integers(1, 16), st.integers(1, 8), st.integers(1, 16))
def test_the_split_always_divides_the_heads(billions, kv_heads, group, gpus):
    layout = choose_layout(model(billions, kv_heads * group, kv_heads), gpus, 80 * 10**9)
    assert kv_heads * group % layout.split == 0
    assert gpus - layout.split < layout.gpus <= gpus


@pytest.mark.parametrize(
    ("entry", "cluster", "gpus"),
    [
        (HARNESS, NODE, 8),
        (COMMAND, NODE, 2),
        ({**HARNESS, "server": ["serve", "{model}", "{port}"]}, NODE, 2),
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
