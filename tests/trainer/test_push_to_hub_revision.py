"""The real Trainer, Hub client and Slurm, on a good day."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from onsave.base.files import sha256_of
from onsave.ledger.ledger import Ledger
from tests.support import ranks, runs
from tests.support.hub import TOKEN
from tests.support.runs import REPO, TEN_SAVES, branch, probe

pytestmark = pytest.mark.slow

HOSTILE = "Say \"hi\" and 'bye'.\n#SBATCH --nodes=99\n$(touch pwned) `touch pwned`; touch pwned %j \\ é"


def test_ten_saves_outlive_rotation_on_a_slow_link(out, hub, slurm, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    hub.fail("lfs_put", delay=0.5)
    keys = {"hub_model_id": REPO, "hub_model_revision": "v1.0", "benchmarks": [probe()], "system_prompt": HOSTILE}
    output = runs.run(out, keys, {**TEN_SAVES, "hub_token": TOKEN}, env={"HF_TOKEN": ""})

    assert "10 of 10 checkpoints are published" in output
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-10"]
    runs.assert_right_revisions(out, range(1, 11))
    assert command("sync", out, "--wait")[0] == 0
    runs.assert_one_job_each(out, hub, slurm)
    assert hub.repos[REPO].private

    job = runs.published(out)[3]["benchmarks"]["probe"]
    assert runs.told(job)["ONSAVE_SYSTEM_PROMPT"] == HOSTILE
    assert not list(tmp_path.rglob("pwned"))
    assert any(b"#SBATCH" in path.read_bytes() for path in Path(job["log"]).parent.iterdir())

    files = hub.read(REPO, branch(3, "v1.0"))
    assert sorted(files) == [
        *(".gitattributes", "README.md", "chat_template.jinja", "config.json", "generation_config.json"),
        *("model.safetensors", "onsave.json", "tokenizer.json", "tokenizer_config.json"),
    ]
    assert json.loads(files["config.json"])["use_cache"] is True
    assert json.loads(files["onsave.json"])["step"] == 3

    assert TOKEN.encode() in (out / "checkpoint-10" / "training_args.bin").read_bytes()
    stored = [path.read_bytes() for path in (out / "_onsave").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in content for content in [*stored, *hub.contents.values(), output.encode()])
    assert not list(out.glob("_onsave/steps/*/*/pin"))


def test_two_ranks_inside_slurm_leave_the_uploads_to_a_follow_up_job(out, hub, slurm, tmp_path):
    keys = {"hub_model_id": REPO, "benchmarks": [probe()]}
    program = tmp_path / "train.py"
    program.write_text(f"from tests.support import runs\nruns.train({str(out)!r}, {keys!r}, {TEN_SAVES!r})\n")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    line = shlex.join([*torchrun, f"--master-port={ranks.free_port()}", str(program)])
    hub.fail("lfs_put", freeze=True)
    log = tmp_path / "train.log"
    wrap = f"PYTHONPATH={Path.cwd()} GLOO_SOCKET_IFNAME=lo {line}"
    subprocess.run(["sbatch", "--wait", "--job-name=train", "--gres=gpu:2", f"--output={log}", "--wrap", wrap])

    assert "will do the rest" in log.read_text()
    assert not runs.published(out)
    hub.recover()
    slurm.wait_until_idle(400)
    runs.assert_right_revisions(out, range(1, 11))
    runs.assert_one_job_each(out, hub, slurm)
    recorded = [save.jobs["probe"].state for save in Ledger(out).read().saves]
    assert recorded == ["done"] * 10  # collected, without anybody running `sync`
    assert "RANK" not in runs.told(runs.published(out)[1]["benchmarks"]["probe"])


def test_without_a_follow_up_job_training_waits_in_its_own(out, hub, slurm):
    keys = {"hub_model_id": REPO, "slurm": {"follow_up_partition": "nowhere"}}
    output = runs.run(out, keys, env={"SLURM_JOB_ID": "1"})
    assert "no follow-up job could be submitted" in output
    runs.assert_right_revisions(out, [2, 4])


def test_uploads_go_through_xet_too(out, hub, tmp_path):
    def train():
        from huggingface_hub import constants

        constants.HF_HUB_DISABLE_XET = False
        runs.train(out, {"hub_model_id": REPO})

    ranks.run(train, env={"HF_HUB_DISABLE_XET": "0", "HF_XET_CACHE": str(tmp_path / "xet")})

    assert hub.xet_bytes > 0 and hub.count("lfs_put") == 0
    for step in (2, 4):
        sent = hub.repos[REPO].find(branch(step)).files["model.safetensors"]
        assert sent.sha256 == sha256_of(out / f"checkpoint-{step}" / "model.safetensors")
        assert runs.published(out)[step]["commit"] == hub.repos[REPO].find(branch(step)).sha


def test_training_is_bit_equal_with_and_without_onsave(out):
    stock = out.with_name("stock")
    runs.run(stock, None, {"max_steps": 5})
    keys = {"callbacks": ["push_to_hub_revision", "save_on_preemption"], "baseline": True, "benchmarks": [probe()]}
    runs.run(out, {**keys, "scheduler": "local"}, {"max_steps": 5})

    assert runs.same_weights(runs.weights_at(out, 5), runs.weights_at(stock, 5))
    runs.assert_right_revisions(out, [0, 2, 4, 5])
    last = runs.published(out)[5]
    told = runs.told(last["benchmarks"]["probe"])
    assert (told["ONSAVE_MODEL"], told["ONSAVE_REVISION"], told["CUDA_VISIBLE_DEVICES"]) == (last["path"], "", "")
    assert Path(last["path"], "model.safetensors").stat().st_nlink == 1


def test_a_sharded_baseline_changes_no_number(out):
    from tests.support.tiny import FSDP2

    stock = out.with_name("stock")
    runs.run(stock, None, FSDP2, world=2)
    runs.run(out, {"baseline": True}, FSDP2, world=2)
    assert runs.same_weights(runs.weights_at(out, 4), runs.weights_at(stock, 4))
    runs.assert_right_revisions(out, [0, 2, 4])


def test_an_adapter_is_published_as_an_adapter(out, hub):
    import peft

    from tests.support import tiny

    runs.run(out, {"hub_model_id": "model"}, kind="lora")
    loaded = peft.PeftModel.from_pretrained(tiny.model(), "tester/model", revision=branch(2))
    assert runs.same_weights(loaded.state_dict(), runs.weights_at(out, 2))
    assert "model.safetensors" not in hub.read("tester/model", branch(2))


@pytest.mark.parametrize("arguments", [{"save_strategy": "epoch"}, {"save_strategy": "steps", "save_steps": 2}])
def test_the_step_at_which_training_stops_early_is_published(out, arguments):
    def train():
        from transformers import TrainerCallback

        import onsave
        from tests.support import tiny

        class Stop(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                control.should_training_stop = state.global_step == 3

        keys = {"publish_every": 100, "benchmarks": [probe(every=100)], "scheduler": "local"}
        callbacks = [onsave.PushToHubRevisionCallback(**keys), Stop()]
        tiny.trainer(out, callbacks=callbacks, max_steps=10, **arguments).train()

    ranks.run(train)
    assert {step: found["benchmarks"]["probe"]["state"] for step, found in runs.published(out).items()} == {3: "done"}


def test_cadences(out):
    keys = {"publish_every": 2, "benchmarks": [probe("often"), probe("rarely", every=4)], "scheduler": "local"}
    output = runs.run(out, keys, {"max_steps": 5, "save_steps": 1})
    assert [(found["step"], found["state"], list(found["benchmarks"])) for found in runs.status(out)] == [
        (1, "skipped", []),
        (2, "published", ["often"]),
        (3, "skipped", []),
        (4, "published", ["often", "rarely"]),
        (5, "published", ["often", "rarely"]),
    ]
    assert "3 of 3 checkpoints" in output and "warning" not in output
