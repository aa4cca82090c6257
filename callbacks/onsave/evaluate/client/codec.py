"""All that the client takes from the model's tokenizer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from onsave.evaluate.client.options import ClientOptions
from onsave.evaluate.client.reasoning import Reasoning, find_marks
from onsave.evaluate.client.template import ChatTemplate
from onsave.evaluate.client.tokens import Tokens


class Codec:
    def __init__(self, tokenizer: Any, options: ClientOptions) -> None:
        self.tokenizer, self._think_end = tokenizer, options.think_end
        self.template = ChatTemplate(tokenizer, options.template_args)
        self.tokens = Tokens(tokenizer, options)

    @cached_property
    def reasoning(self) -> Reasoning:
        return Reasoning(find_marks(self.tokenizer, self.template, self._think_end))

    @cached_property
    def marks(self) -> list[str]:
        """These must stay in an answer's text, even if they are special tokens."""
        return [mark for marks in self.reasoning.marks for mark in (marks.start, marks.end)]

    def decode(self, tokens: Sequence[int], stop: Sequence[str]) -> str:
        return self.tokens.decode(tokens, keep=[*self.marks, *stop])
