"""The real `axolotl train`, `swift sft` and `llamafactory-cli train`, with onsave's keys in their own config."""

import json
import shutil

import pytest
import yaml

from tests.support import runs
from tests.support.recipes import fenced

pytestmark = pytest.mark.extended

REPO = "acme/my-model"
PROMPT = "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"
ALL_CALLBACKS = "async_checkpoint, save_on_preemption, auto_resume"
KILLED = (-9, 256 - 9)  # the second is what `swift` makes of its child's status
WITHOUT_TRITON = {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}
LORA = {
    "axolotl": {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True} | WITHOUT_TRITON,
    "ms-swift": {"tuner_type": "lora", "lora_rank": 2, "use_hf": True},
    "llamafactory": {"finetuning_type": "lora", "lora_rank": 2},
}


def lines_of_the_manual(framework, callbacks=ALL_CALLBACKS, **interrupt):
    """The real gsm8k downloads its data, so its name is given to a benchmark that returns the step."""
    (framework.folder / "offline.yaml").write_text(yaml.safe_dump({"gsm8k": {"command": runs.probe()["command"]}}))
    lines = fenced("frameworks.md", "yaml")[0].replace("auto_resume", f"{callbacks}, {{interrupt: {interrupt}}}")
    return f"{lines}  catalogue: offline.yaml\n  scheduler: local\n"


def download(framework, step):
    (folder := framework.folder / f"revision {step}").mkdir(exist_ok=True)
    for name, content in framework.hub.read(REPO, runs.branch(step, "v1.10")).items():
        (folder / name).write_bytes(content)
    return folder


def weights_of(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def assert_published_and_scored(framework, steps):
    from transformers import AutoTokenizer

    published = runs.published(out := framework.folder / "out")
    assert list(published) == steps, runs.status(out)
    for step, found in published.items():
        assert (found["repo"], found["revision"]) == (REPO, runs.branch(step, "v1.10"))
        assert found["benchmarks"]["gsm8k"]["scores"]["step"] == step
        tokenizer = AutoTokenizer.from_pretrained(download(framework, step))
        chat = [{"role": "user", "content": "red"}]
        assert tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == PROMPT


def test_a_killed_and_preempted_run_publishes_the_models_of_a_run_without_onsave(framework):
    out, plain = framework.folder / "out", framework.folder / "plain"
    own_resume = {"auto_resume_from_checkpoints": True} if framework.name == "axolotl" else {}
    assert "onsave: " not in framework.train(output_dir="plain")
    assert not list(plain.rglob("_onsave"))

    framework.train(lines_of_the_manual(framework, "auto_resume", kill_at=4), status=KILLED, **own_resume)
    shutil.copytree(out / "checkpoint-2", out / "checkpoint-4")  # as if it had died in the next save
    for name in ("optimizer.pt", "trainer_state.json"):
        (out / "checkpoint-4" / name).unlink()

    output = framework.train(lines_of_the_manual(framework, preempt_at=5), status=75, **own_resume)
    assert f"resuming from {out / 'checkpoint-2'}" in output and "preempted: step 5 is saved" in output
    assert f"resuming from {out / 'checkpoint-5'}" in framework.train(lines_of_the_manual(framework), **own_resume)

    assert_published_and_scored(framework, [2, 4, 5, 6, 8])
    for step in (2, 4, 6, 8):
        (unbroken,) = plain.rglob(f"checkpoint-{step}")
        assert runs.same_weights(weights_of(download(framework, step)), weights_of(unbroken)), step
    assert {path.name for path in unbroken.iterdir()} <= {path.name for path in (out / "checkpoint-8").iterdir()}
    assert framework.hub.repos[REPO].private
    assert "model.safetensors" not in framework.hub.read(REPO, "main")
    if framework.name == "ms-swift":
        assert (out / "last-checkpoint").resolve() == out / "checkpoint-8"
    if framework.name == "axolotl":
        counts = [json.loads((run / "checkpoint-8" / "tokens_state.json").read_text()) for run in (out, plain)]
        assert counts[0] == counts[1]


def test_an_adapter_is_resumed_and_published_beside_the_frameworks_own_push(framework):
    from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
    from safetensors.torch import load_file

    out = framework.folder / "out"
    lines = lines_of_the_manual(framework, kill_at=3).replace(f"  hub_model_id: {REPO}\n", "  keep: {last: 9}\n")
    keys = LORA[framework.name] | {"hub_model_id": REPO, "max_steps": 5, "save_steps": 1}
    # ms-swift's own push of an adapter names its base by a local path, which the Hub refuses, also without onsave.
    pushes = framework.name != "ms-swift"
    keys |= {} if framework.name == "axolotl" else {"push_to_hub": pushes}
    framework.train(lines, status=KILLED, **keys)
    command = "axolotl train config.yaml" if framework.name == "axolotl" else None  # with its default launcher
    assert "resuming from" in framework.train(lines.replace("'kill_at': 3", ""), command=command, **keys)

    assert_published_and_scored(framework, [1, 2, 3, 4, 5])
    assert len(list(out.glob("checkpoint-*"))) == 5
    last = download(framework, 5)
    assert "max_new_tokens" not in json.loads((last / "generation_config.json").read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(framework.folder)  # the base model has a relative path
        loaded = get_peft_model_state_dict(AutoPeftModelForCausalLM.from_pretrained(last))
    trained = load_file(out / "checkpoint-5" / "adapter_model.safetensors")
    assert runs.same_weights(loaded, trained)
    assert all(tensor.any() for tensor in trained.values())
    assert ("adapter_model.safetensors" in framework.hub.read(REPO, "main")) == pushes


@pytest.mark.parametrize("framework", ["ms-swift", "llamafactory"], indirect=True)  # axolotl needs a GPU for each rank
def test_two_ranks_save_when_only_the_command_gets_the_signal(framework):
    command = {
        "ms-swift": "swift sft config.yaml",
        "llamafactory": "torchrun --nproc_per_node 2 -m llamafactory.launcher config.yaml",
    }[framework.name]
    env = {"NPROC_PER_NODE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "600"
    lines = lines_of_the_manual(framework, preempt_at=3)
    output = framework.train(lines, command=command, env=env, status=1, ddp_backend="gloo")
    assert output.count("preempted: step 3 is saved") == 1
    assert (framework.folder / "out" / "checkpoint-3" / "rng_state_1.pth").exists()
    assert [step for step, _ in runs.states(framework.folder / "out")] == [2, 3]


def test_preference_training_publishes_and_scores(framework):
    chat = [{"role": "user", "content": "red"}]
    good, bad = ({"role": "assistant", "content": text} for text in ("RED", "no"))
    row, keys = {"messages": chat, "chosen": good, "rejected": bad}, {"max_steps": 2, "save_steps": 1}
    lines, command = lines_of_the_manual(framework), None
    if framework.name == "axolotl":
        row = {"prompt": "red", "chosen": "RED", "rejected": "no"}
        keys |= {"rl": "dpo", "datasets": [{"path": "train.jsonl", "ds_type": "json", "type": "chatml.prompt_pairs"}]}
    elif framework.name == "ms-swift":  # with flags, as most of its examples are written
        row, ours = {"messages": [*chat, good], "rejected_response": "no"}, yaml.safe_load(lines)
        lines, command = "", "swift rlhf config.yaml --rlhf_type dpo --hub_model_revision v1.10 --benchmarks gsm8k"
        command += " --callbacks graceful_exit push_to_hub_revision auto_resume async_checkpoint"
        command += " --template qwen3"  # ChatML with empty reasoning in every answer
        command += f" --onsave {json.dumps(ours['onsave'], separators=(',', ':'))}"
    else:
        info = json.loads((path := framework.folder / "dataset_info.json").read_text())
        info["train"] |= {"ranking": True, "columns": {name: name for name in row}}
        path.write_text(json.dumps(info))
        keys |= {"stage": "dpo"}
        lines, command = lines.replace("v1.10", "v1"), "llamafactory-cli train config.yaml hub_model_revision=v1.10"
    (framework.folder / "train.jsonl").write_text((json.dumps(row) + "\n") * 4)
    framework.train(lines, command=command, **keys)
    assert_published_and_scored(framework, [1, 2])


def test_mistakes_are_reported_with_their_line_before_the_model_loads(framework):
    unsupported, reason = {
        "axolotl": ({"adapter": "lora", "relora": True, "jagged_restart_steps": 2}, "ReLoRA changes the base model"),
        "ms-swift": ({"add_version": True}, "makes a new output folder at each start"),
        "llamafactory": ({"stage": "rm"}, "does not support stage: rm"),
    }[framework.name]
    (framework.folder / "model" / "model.safetensors").write_text("not weights")
    lines = "benchmarks: [gsm8]\ncallbacks: [push_to_hub_revision, auto_resume, async_checkpoints]\n"
    output = framework.train(lines, status=2, **LORA[framework.name] | unsupported)
    assert 'config.yaml, line 1: unknown benchmark "gsm8"' in output
    assert 'config.yaml, line 2: unknown callback "async_checkpoints"' in output
    assert reason in output and "Traceback" not in output
