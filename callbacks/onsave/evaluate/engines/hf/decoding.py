"""Chooses each next token inside `generate`, and says when an answer has ended."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers

from onsave.evaluate.engines.engine import Completion, Prompt, Sampling, holds_stop, not_finite


class Draft:
    """One answer while it is generated. It has its own random numbers, so the rest of the batch does not change it."""

    def __init__(self, index: int, prompt: Prompt, end_tokens: frozenset[int], tokenizer: Any) -> None:
        self.prompt, self._index, self._end_tokens, self._tokenizer = prompt, index, end_tokens, tokenizer
        self.tokens: list[int] = []
        self.completion = None if prompt.limit > 0 else Completion(index, [], "limit")
        self._stop = [text for text in prompt.stop if text]
        self._tail = max((len(text.encode()) for text in self._stop), default=0) + 2  # a token has at least one byte
        self._generator: Any = None

    def add(self, token: int) -> None:
        if token in self._end_tokens:
            self.completion = Completion(self._index, self.tokens, "end")
            return
        self.tokens.append(token)
        # The tail is quick to decode, but its text may start differently from the same place in the whole answer.
        if all(holds_stop(self._tokenizer, part, self._stop) for part in (self.tokens[-self._tail :], self.tokens)):
            self.completion = Completion(self._index, self.tokens, "stop")
        elif len(self.tokens) == self.prompt.limit:
            self.completion = Completion(self._index, self.tokens, "limit")

    def fill_with_noise(self, row: torch.Tensor) -> None:
        if self._generator is None:
            self._generator = torch.Generator(row.device).manual_seed(self.prompt.seed)
        row.exponential_(generator=self._generator)


class ChooseTokens(transformers.LogitsProcessor):
    """Leaves one possible token in each row, which greedy `generate` then takes."""

    def __init__(self, drafts: Sequence[Draft], sampling: Sampling) -> None:
        self._drafts, self._samples, self._steps = drafts, sampling.temperature > 0, _steps(sampling, drafts)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        is_finite = scores.amax(-1).isfinite()
        for step in self._steps:
            scores = step(input_ids, scores)
        if self._samples:  # the largest of probability / exponential noise is a sample
            noise = torch.ones_like(scores)
            for draft, row in zip(self._drafts, noise, strict=True):
                draft.fill_with_noise(row)
            scores = scores.softmax(-1) / noise.clamp_(min=torch.finfo(noise.dtype).tiny)
        chosen = scores.argmax(-1)
        for draft, token in zip(self._drafts, chosen.where(is_finite, -1).tolist(), strict=True):
            if draft.completion is None:
                if token < 0:
                    raise not_finite()
                draft.add(token)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0)


class HasEnded(transformers.StoppingCriteria):
    def __init__(self, drafts: Sequence[Draft]) -> None:
        self._drafts = drafts

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.tensor([draft.completion is not None for draft in self._drafts], device=input_ids.device)


def _penalised(sampling: Sampling, drafts: Sequence[Draft], _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    answers = (torch.tensor(draft.tokens, dtype=torch.long) for draft in drafts)
    counts = torch.stack([answer.bincount(minlength=scores.shape[1]) for answer in answers]).to(scores)
    return scores - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()


def _steps(sampling: Sampling, drafts: Sequence[Draft]) -> list[Any]:
    """In the order in which `generate` applies them."""
    steps: list[Any] = []
    if sampling.repetition_penalty != 1:
        steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if sampling.presence_penalty or sampling.frequency_penalty:
        steps.append(partial(_penalised, sampling, drafts))
    if sampling.temperature > 0:
        steps.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
        if sampling.top_k and sampling.top_k > 0:
            steps.append(transformers.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            steps.append(transformers.TopPLogitsWarper(sampling.top_p))
        if sampling.min_p > 0:
            steps.append(transformers.MinPLogitsWarper(sampling.min_p))
    return steps
