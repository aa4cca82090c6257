"""What a benchmark's entry says about prompts and answers, under the same names for every harness."""

from dataclasses import dataclass, field
from typing import Any, Literal

SEED = 1234

# How a context and its choice become tokens. "separate" encodes each alone. The others encode the joined text, and
# differ only if a token spans the border. "joined" gives it to the context, and "lm-eval" keeps the context's own.
Pairing = Literal["separate", "joined", "lm-eval"]


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    generation: dict[str, Any] = field(default_factory=dict)  # it overrides the task's decoding
    seed: int = SEED
    token_limit: int | None = None  # in a trial, the most tokens that an answer may have
    template_args: dict[str, Any] = field(default_factory=dict)
    think_end: str | int | None = None  # the user's own mark for the end of reasoning, as text or as a token
    add_special_tokens: bool = True  # those that the tokenizer adds to a text
    add_bos: bool = False  # even if the tokenizer adds none
    prefix_token: int | None = None  # the context of a text that has none
    pairing: Pairing = "lm-eval"
