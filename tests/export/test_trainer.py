"""Real sharded training under the Trainer, against `save_pretrained` of the gathered model."""

import os

import peft
import pytest
import torch
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

import onsave
from tests.support import ranks, tiny
from tests.support.deepspeed_cpu import deepspeed_on_cpu, require_deepspeed, zero
from tests.support.exports import assert_same_weights, config_in

pytestmark = pytest.mark.slow

KINDS = ("dense", "tied", "moe", "lora")
FSDP2_FULL = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
FSDP1 = {
    "fsdp": True,
    "fsdp_config": {"version": 1, "state_dict_type": "SHARDED_STATE_DICT", "sync_module_states": False},
}
# name: ranks, training arguments, and the models that those ranks train one after another
SETUPS = {
    "fsdp2-on-2": (2, tiny.FSDP2, [(kind, bf16) for kind in KINDS for bf16 in (False, True)]),
    "fsdp2-on-3": (3, tiny.FSDP2, [(kind, bf16) for kind in KINDS for bf16 in (False, True)]),
    "fsdp2-full": (2, FSDP2_FULL, [("tied", True), ("moe", False), ("lora", False)]),
    "fsdp1": (2, FSDP1, [("tied", False), ("moe", False), ("lora", False)]),
    "ddp": (2, {}, [("moe", True)]),
    "zero2": (2, zero(2), [("tied", False), ("moe", True)]),
    "zero3": (3, zero(3), [("dense", False), ("tied", True), ("moe", False), ("lora", False)]),
}
CASES = [(setup, kind, bf16) for setup, (_, _, models) in SETUPS.items() for kind, bf16 in models]


def gathered(trainer, setup):
    """The whole state on every rank. Each branch also proves that training really was sharded that way."""
    model = trainer.model
    if setup.startswith("fsdp2"):
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        return {name: value.full_tensor() for name, value in model.state_dict().items()}
    if setup == "fsdp1":
        assert isinstance(model, FullyShardedDataParallel)
        with FullyShardedDataParallel.summon_full_params(model):
            return {name: value.clone() for name, value in model.named_parameters(remove_duplicate=False)}
    if setup.startswith("zero"):
        import deepspeed

        assert f"zero{trainer.deepspeed.zero_optimization_stage()}" == setup
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: value.clone() for name, value in model.state_dict().items()}
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return model.state_dict()


def train(root, setup):
    _, arguments, models = SETUPS[setup]
    dtypes = {False: torch.float32, True: torch.bfloat16}
    references = [tiny.model(kind, dtypes[bf16]) for kind, bf16 in models]  # later, ZeRO-3 would shard these too
    if setup.startswith("zero"):
        deepspeed_on_cpu()
    elif setup.startswith("fsdp"):
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        ranks.fsdp_on_cpu()
    managers = []
    for (kind, bf16), reference in zip(models, references, strict=True):
        folder, dtype = root / f"{kind}-{bf16}", dtypes[bf16]
        trainer = tiny.trainer(folder / "out", kind, dtype=dtype, bf16=bf16, max_steps=2, **arguments)
        manager = onsave.attach(trainer, callbacks=["push_to_hub_revision"], scheduler="local")
        trainer.train()
        reference.load_state_dict(gathered(trainer, setup))
        if trainer.is_world_process_zero():
            reference.save_pretrained(folder / "reference")
        managers.append(manager)
    for manager in managers:
        manager.wait()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a run. All the models of a set-up are trained when the first is asked for."""
    roots = {}

    def folder_of(setup, kind, bf16):
        if setup.startswith("zero"):
            require_deepspeed()
        if setup not in roots:
            roots[setup] = tmp_path_factory.mktemp(setup)
            ranks.run(train, roots[setup], setup, world=SETUPS[setup][0])
        return roots[setup] / f"{kind}-{bf16}"

    return folder_of


def assert_loads(folder, kind):
    if kind == "lora":
        peft.PeftModel.from_pretrained(tiny.model(), folder)
    else:
        _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(("setup", "kind", "bf16"), CASES)
def test_the_revision_is_what_save_pretrained_writes(trained, setup, kind, bf16):
    folder = trained(setup, kind, bf16)
    revision = folder / "out/_onsave/revisions/main-step-000000002"

    assert_same_weights(revision, folder / "reference")
    assert_loads(revision, kind)
    name = "adapter_config.json" if kind == "lora" else "config.json"
    assert config_in(revision, name) == config_in(folder / "reference", name)
    assert not [path for path in revision.iterdir() if path.suffix in (".bin", ".pt", ".pth", ".py")]


@pytest.mark.parametrize(("setup", "kind"), [("fsdp2-on-2", "moe"), ("fsdp2-on-3", "lora"), ("zero3", "dense")])
def test_a_sharded_run_leaves_a_model_in_its_output_folder(trained, setup, kind):
    folder = trained(setup, kind, False)

    assert_same_weights(folder / "out", folder / "reference")
    assert_loads(folder / "out", kind)


@pytest.mark.parametrize("setup", ["fsdp2-on-3", "fsdp1", "zero3"])
def test_the_command_needs_no_template(trained, cli, tmp_path, setup):
    folder = trained(setup, "moe", False)

    assert cli("export", folder / "out/checkpoint-2", tmp_path / "dest", "--base", folder / "reference")[0] == 0

    assert_same_weights(tmp_path / "dest", folder / "reference")
