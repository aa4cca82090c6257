"""Ways to set up a model for training, each with the usual way to load its revision."""

from collections.abc import Callable
from dataclasses import dataclass, field

import peft
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from tests.support import tiny


def write_bases(root):
    """The folders that the set-ups load from."""
    for kind in ("dense", "tied", "moe"):
        tiny.save_model(root / kind, kind, initializer_range=0.2)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=len(tiny.WORDS), d_model=8, d_ff=8, d_kv=4, num_layers=1, **ids)
    transformers.T5ForConditionalGeneration(config).save_pretrained(root / "t5")
    return root


def lora(model, name="default", **options):
    usual = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | options), name)


class WithValueHead(transformers.LlamaForCausalLM):
    """The value changes the loss, and not the logits."""

    def __init__(self, config):
        super().__init__(config)
        self.value_head = torch.nn.Linear(config.vocab_size, 1)
        self.post_init()

    def forward(self, input_ids, labels=None, attention_mask=None, **kwargs):
        output = super().forward(input_ids, attention_mask=attention_mask, labels=labels, **kwargs)
        value = self.value_head(output.logits)
        if labels is not None:
            output.loss = output.loss + value.square().mean()
        return output


class WithExtraLayer(WithValueHead):
    def forward(self, input_ids, labels=None, attention_mask=None, **kwargs):
        output = super().forward(input_ids, labels, attention_mask, **kwargs)
        output.logits = output.logits * self.value_head(output.logits)
        return output


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.lm = model

    def forward(self, input_ids, labels=None):
        return self.lm(input_ids=input_ids, labels=labels)


def add_tokens(model, tokenizer):
    tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "<blank>"})
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} <end> {% endfor %}"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model


def untie(model, tokenizer):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def beside_a_frozen_adapter(model, tokenizer):
    model = lora(model, init_lora_weights=False)
    model.add_adapter("policy", peft.LoraConfig(r=4, target_modules=["k_proj"], task_type="CAUSAL_LM"))
    model.set_adapter("policy")
    return model


def added_by_transformers(model, tokenizer):
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"), "mine")
    return model


def unsaveable_generation_config(model, tokenizer):
    model.generation_config.temperature = 0.7  # without do_sample
    return model


def load_wrapper(folder, base):
    wrapper = Wrapper(AutoModelForCausalLM.from_pretrained(base))
    wrapper.load_state_dict(load_file(folder / "model.safetensors"))
    return wrapper


def load_adapter(folder, base):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


@dataclass(frozen=True)
class Setup:
    change: Callable = lambda model, tokenizer: model
    base: str = "dense"
    kind: type = AutoModelForCausalLM
    load: Callable | None = None  # by default, `kind.from_pretrained`
    arguments: dict = field(default_factory=dict)
    generates: bool = True
    is_scored: bool = True  # by a harness

    def build(self, bases):
        """The same call always gives the same model and tokenizer."""
        torch.manual_seed(0)
        tokenizer = tiny.tokenizer()
        return self.change(self.kind.from_pretrained(bases / self.base), tokenizer), tokenizer

    def load_revision(self, folder, bases):
        return self.load(folder, bases / self.base) if self.load else self.kind.from_pretrained(folder)

    def dataset(self):
        is_classifier = self.kind is AutoModelForSequenceClassification
        return [{**row, "labels": row["labels"][0] % 2} if is_classifier else row for row in tiny.dataset(16)]


def adapter(change, **options):
    return Setup(change, load=load_adapter, **options)


_PROMPT = {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}
_SCHEDULE_FREE = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
_NOT_A_LANGUAGE_MODEL = {"generates": False, "is_scored": False}

SETUPS = {
    "tied": Setup(base="tied"),
    "untied-in-memory": Setup(untie, base="tied"),
    "moe": Setup(base="moe"),
    "added-tokens": Setup(add_tokens, base="tied"),
    "generation-config": Setup(unsaveable_generation_config),
    "compiled": Setup(lambda model, _: torch.compile(model, backend="eager"), base="tied"),
    "value-head": Setup(kind=WithValueHead, load=lambda folder, _: AutoModelForCausalLM.from_pretrained(folder)),
    "wrapper": Setup(lambda model, _: Wrapper(model), base="tied", load=load_wrapper, **_NOT_A_LANGUAGE_MODEL),
    "seq2seq": Setup(base="t5", kind=AutoModelForSeq2SeqLM),
    "classifier": Setup(kind=AutoModelForSequenceClassification, **_NOT_A_LANGUAGE_MODEL),
    "schedule-free": Setup(arguments=_SCHEDULE_FREE),
    "lora-schedule-free": adapter(lambda model, _: lora(model), arguments=_SCHEDULE_FREE),
    "lora-on-moe": adapter(lambda model, _: lora(model), base="moe"),
    "dora": adapter(lambda model, _: lora(model, use_dora=True), base="tied"),
    "pissa": adapter(lambda model, _: lora(model, init_lora_weights="pissa")),
    "lora-added-tokens": adapter(lambda model, tokenizer: lora(add_tokens(model, tokenizer))),
    "lora-trained-head": adapter(
        lambda model, tokenizer: lora(add_tokens(model, tokenizer), modules_to_save=["embed_tokens", "lm_head"])
    ),
    "lora-trained-tokens": adapter(lambda model, _: lora(model, trainable_token_indices=[3, 4])),
    "lora-classifier": Setup(
        lambda model, _: lora(model, task_type="SEQ_CLS"),
        kind=AutoModelForSequenceClassification,
        load=lambda folder, _: peft.AutoPeftModelForSequenceClassification.from_pretrained(folder),
        **_NOT_A_LANGUAGE_MODEL,
    ),
    "two-adapters": adapter(beside_a_frozen_adapter),
    "added-by-transformers": adapter(added_by_transformers),
    "prompt-tuning": adapter(lambda model, _: peft.get_peft_model(model, peft.PromptTuningConfig(**_PROMPT))),
}
