"""Models, data and trainers small enough to train in a fraction of a second."""

import os

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<eos>", "<unk>", *"abcdefghijklmnopqrstuvwxyz", *"0123456789"]
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )


def model(kind="dense", dtype=torch.float32, **sizes):
    """`kind` is dense, tied, moe, vlm or lora. The same call always gives the same weights."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": len(WORDS),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": None,
        "tie_word_embeddings": kind == "tied",
        **sizes,
    }
    if kind == "moe":
        config = transformers.Qwen3MoeConfig(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, **sizes)
    else:
        config = transformers.LlamaConfig(**sizes)
    auto = transformers.AutoModelForCausalLM
    if kind == "vlm":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **vision)
        config = transformers.LlavaConfig(text_config=config, vision_config=vision)
        auto = transformers.AutoModelForImageTextToText
    key = "dtype" if hasattr(transformers.PretrainedConfig, "torch_dtype") else "torch_dtype"  # its name before 4.56
    made = auto.from_config(config, **{key: dtype})
    if kind == "lora":
        import peft

        made = peft.get_peft_model(made, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    return made


def save_model(folder, kind="dense", **options):
    model(kind, **options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def dataset(rows=96):
    ids = torch.randint(3, len(WORDS), (rows, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


def arguments(output_dir, **overrides):
    defaults = {
        "max_steps": 4,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "logging_strategy": "no",
    }
    known = transformers.TrainingArguments.__dataclass_fields__
    if "train_sampling_strategy" in overrides.keys() - known.keys():  # transformers 4 has a flag for each strategy
        overrides[overrides.pop("train_sampling_strategy")] = True
    if "fsdp_config" in overrides and not hasattr(transformers.TrainingArguments, "_process_fsdp_args"):
        os.environ.update({f"FSDP_{key.upper()}": str(value) for key, value in overrides["fsdp_config"].items()})
    return transformers.TrainingArguments(str(output_dir), **{**defaults, **overrides})


def trainer(output_dir, kind="dense", *, callbacks=None, dtype=torch.float32, **overrides):
    args = arguments(output_dir, **overrides)
    return transformers.Trainer(
        model(kind, dtype),
        args,
        train_dataset=dataset(),
        eval_dataset=dataset(4),
        processing_class=tokenizer(),
        callbacks=callbacks,
    )
