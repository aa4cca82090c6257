"""What the fork server imports once, for every process that `ranks` starts."""

import gc

import peft  # noqa: F401
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM, Trainer  # noqa: F401

gc.freeze()  # each `train()` collects garbage, and would walk through all these modules
