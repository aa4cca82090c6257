"""What the fork server imports once, for every process that `ranks` starts."""

import peft  # noqa: F401
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM, Trainer  # noqa: F401
