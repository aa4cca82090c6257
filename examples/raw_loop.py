"""A training loop without a Trainer. Kill it at any moment, and run the same command again.

    python examples/raw_loop.py runs/loop
    torchrun --nproc-per-node 2 examples/raw_loop.py runs/loop     # sharded with FSDP2

It teaches a tiny language model to count, on the CPU. To publish each checkpoint, give the manager `hub_model_id`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import onsave

VOCABULARY = 64
GLOBAL_BATCH = 12


def make_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    return model


def batch_for(step: int) -> torch.Tensor:
    """This rank's rows. They depend on the step alone, so a run may go on with another number of ranks."""
    starts = torch.randint(VOCABULARY, (GLOBAL_BATCH, 1), generator=torch.Generator().manual_seed(step))
    rows = (starts + torch.arange(16)) % VOCABULARY
    return rows[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else rows


def train(output_dir: str, steps: int, save_every: int) -> None:
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)

    with onsave.CheckpointManager(
        output_dir, model=model, optimizer=optimizer, lr_scheduler=scheduler, callbacks=["async_checkpoint"]
    ) as manager:
        resumed = manager.load()
        done, tokens = (resumed.step, resumed.extra["tokens"]) if resumed else (0, 0)
        for step in range(done + 1, steps + 1):
            batch = batch_for(step)
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            tokens += GLOBAL_BATCH * batch.shape[1]
            if step % save_every == 0 or step == steps:
                manager.save(step, extra={"tokens": tokens}, metadata={"loss": loss.item()})

    if not dist.is_initialized() or dist.get_rank() == 0:
        for checkpoint in manager.checkpoints():
            print(f"step {checkpoint.step}: loss {checkpoint.metadata['loss']:.3f} in {checkpoint.path}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny model, with checkpoints.")
    parser.add_argument("output_dir")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=20)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(arguments.output_dir, arguments.steps, arguments.save_every)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
