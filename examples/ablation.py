"""A two-run ablation: is a small or a large batch better at equal tokens? A tiny model learns to sort digits.

It needs no download, token or GPU:

    python examples/ablation.py runs/ablation
    onsave report runs/ablation/batch-128 runs/ablation/batch-32 --x tokens --html runs/ablation/report.html
    onsave compare runs/ablation/batch-128 runs/ablation/batch-32 --show 1
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

import onsave

DIGITS, SEPARATOR = 10, 10  # the length of a question, and the token after it


def questions(count: int, seed: int) -> torch.Tensor:
    """Rows of digits, the separator, and the same digits in order."""
    digits = torch.randint(10, (count, DIGITS), generator=torch.Generator().manual_seed(seed))
    return torch.cat([digits, torch.full((count, 1), SEPARATOR), digits.sort().values], dim=1)


def sorting(revision: Any) -> dict[str, float]:
    """The benchmark. It also writes each answer, so that onsave can compare two models item by item."""
    rows, model = questions(300, seed=1), AutoModelForCausalLM.from_pretrained(revision.model)
    answers = model.generate(rows[:, :-DIGITS], max_new_tokens=DIGITS, do_sample=False)[:, -DIGITS:]
    right = (answers == rows[:, -DIGITS:]).all(dim=1).double()
    with Path(os.environ["ONSAVE_ITEMS"]).open("w") as items:
        for number, row in enumerate(rows):
            texts = {"input": row[:DIGITS], "output": answers[number], "target": row[-DIGITS:]}
            texts = {key: " ".join(map(str, digits.tolist())) for key, digits in texts.items()}
            print(json.dumps({"id": number, "scores": {"accuracy": right[number].item()}, **texts}), file=items)
    return {"accuracy": right.mean(), "accuracy_stderr": right.std() / len(right) ** 0.5}


def train(folder: Path, batch_size: int, examples: int, saves: int) -> None:
    set_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=SEPARATOR + 1, bos_token_id=None, eos_token_id=None, **sizes)
    rows = questions(examples, seed=0)
    labels = rows.masked_fill(torch.arange(rows.shape[1]) <= DIGITS, -100)
    every = examples // batch_size // saves
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch_size,
        num_train_epochs=1,
        learning_rate=3e-3,
        save_steps=every,
        logging_steps=every,
        include_num_input_tokens_seen=True,  # for `--x tokens`
        use_cpu=True,
        report_to="none",
    )
    data = torch.utils.data.StackDataset(input_ids=rows, labels=labels)
    trainer = Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=data)
    benchmark = onsave.Benchmark(sorting).with_resources(gpus=0, cpus=1)
    onsave.attach(trainer, callbacks=["push_to_hub_revision"], benchmarks=[benchmark], scheduler="local")
    trainer.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--examples", type=int, default=9216)
    parser.add_argument("--saves", type=int, default=6)
    options = parser.parse_args()
    for size in (128, 32):
        train(options.folder / f"batch-{size}", size, options.examples, options.saves)
