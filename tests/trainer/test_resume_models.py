"""auto_resume accepts every checkpoint that it wrote, and restores all that was trained."""

import os
from functools import partial

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from tests.support import ranks, tiny
from tests.support.resuming import MODES, Net, assert_resumes_exactly

pytestmark = pytest.mark.slow

TASK = {"task_type": "CAUSAL_LM"}
PROMPT = {"num_virtual_tokens": 2, **TASK}
EMBEDDINGS = ["embed_tokens", "lm_head"]


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **TASK, **options})


def resized(base):
    base.resize_token_embeddings(len(tiny.WORDS) + 3, mean_resizing=False)
    return base


def with_unfrozen_norm(base):
    model = peft.get_peft_model(base, lora())
    base.model.norm.weight.requires_grad_()
    return model


def with_two_trained_adapters(base):
    model = peft.get_peft_model(base, lora())
    model.add_adapter("second", lora(target_modules=["v_proj"]))
    model.base_model.set_adapter(["default", "second"])
    return model


def with_own_adapter(base):
    base.add_adapter(lora())
    return base


def with_compiled_part(base):
    base.model.norm = torch.compile(base.model.norm, backend="eager")
    return base


class Wrapper(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.inner, self.scale = peft.get_peft_model(base, lora()), torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids=input_ids, labels=labels).loss * self.scale}


def adapted(config):
    return lambda base: peft.get_peft_model(base, config())


SETUPS = {
    "added tokens": lambda base: peft.get_peft_model(resized(base), lora(modules_to_save=EMBEDDINGS)),
    "frozen added tokens": lambda base: peft.get_peft_model(resized(base), lora()),
    "trainable tokens": lambda base: peft.get_peft_model(resized(base), lora(trainable_token_indices=[3, 40])),
    "adapted embeddings": adapted(partial(lora, target_modules=["q_proj", *EMBEDDINGS])),
    "dora": adapted(partial(lora, use_dora=True)),
    "biases": adapted(partial(lora, bias="all")),
    "adalora": adapted(partial(peft.AdaLoraConfig, target_modules=["q_proj"], total_step=4, **TASK)),
    "ia3": adapted(partial(peft.IA3Config, **TASK)),
    "vera": adapted(partial(peft.VeraConfig, r=2, target_modules=["q_proj"], **TASK)),
    "vblora": adapted(
        partial(peft.VBLoRAConfig, target_modules=["q_proj"], vector_length=4, save_only_topk_weights=True, **TASK)
    ),
    "layer norms": adapted(partial(peft.LNTuningConfig, **TASK)),
    "prompt tuning": adapted(partial(peft.PromptTuningConfig, **PROMPT)),
    "p-tuning": adapted(partial(peft.PromptEncoderConfig, encoder_hidden_size=8, **PROMPT)),
    "prefix tuning": adapted(partial(peft.PrefixTuningConfig, prefix_projection=True, encoder_hidden_size=8, **PROMPT)),
    "unfrozen norm": with_unfrozen_norm,
    "two adapters": with_two_trained_adapters,
    "add_adapter": with_own_adapter,
    "compiled part": with_compiled_part,
    "wrapper": Wrapper,
    "batch norm": lambda base: peft.get_peft_model(Net(), peft.LoraConfig(r=2, target_modules=["head"])),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), attention_bias=True)


def make(output_dir, base, name, mode="plain"):
    arguments = tiny.arguments(output_dir, remove_unused_columns=False, **MODES[mode])
    torch.manual_seed(0)
    return Trainer(SETUPS[name](AutoModelForCausalLM.from_pretrained(base)), arguments, train_dataset=tiny.dataset())


@pytest.mark.parametrize("name", SETUPS)
def test_it_resumes_its_own_checkpoint(name, base, tmp_path):
    assert_resumes_exactly(partial(make, base=base, name=name), tmp_path, [2])


@pytest.mark.parametrize("mode", ["fsdp2", "fsdp2-full"])
def test_it_resumes_its_own_sharded_checkpoint(mode, base, tmp_path):
    def check():
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        ranks.fsdp_on_cpu()
        for name in ("added tokens", "unfrozen norm", "two adapters"):
            assert_resumes_exactly(partial(make, base=base, name=name, mode=mode), tmp_path / name, [2])

    ranks.run(check, world=2)
