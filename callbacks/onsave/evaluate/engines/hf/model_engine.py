"""An engine on one loaded model. It uses only batched `generate` and plain `forward`, which every class has."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from onsave.base import compat
from onsave.base.errors import OnsaveError
from onsave.evaluate.engines.engine import Choices, Completion, EngineInfo, Likelihood, Prompt, not_finite
from onsave.evaluate.engines.hf.batches import Batcher
from onsave.evaluate.engines.hf.decoding import ChooseTokens, Draft, HasEnded
from onsave.evaluate.engines.hf.loading import torch_dtype, without_adapter
from onsave.evaluate.engines.setup import EngineSetup, context_of, end_tokens

Tokens = tuple[int, ...]
# What the model reads in one pass: its input, and for an encoder-decoder the labels.
_Pass = tuple[Tokens, Tokens]

_BATCH_ON_GPU = 64
_MASKED_LAYERS = {"full_attention", "sliding_attention"}
# Their recurrent state stays zero over padding.
_MASKED_RECURRENT_MODELS = {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
_MIX_ROWS = {"rwkv"}  # in transformers, its cached step is wrong for a batch


class ModelEngine:
    def __init__(self, model: Any, tokenizer: Any, setup: EngineSetup) -> None:
        self._model, self._tokenizer, plain = model, tokenizer, without_adapter(model)
        config = plain.config.get_text_config(decoder=True)
        prompt_tokens = 0 if model is plain else getattr(model.active_peft_config, "num_virtual_tokens", 0)
        context = setup.chosen_context or context_of(plain.config)
        self._info = EngineInfo(
            name="hf",
            context=context and context - prompt_tokens,
            end_tokens=end_tokens(setup.revision, tokenizer),
            dtype=str(plain.dtype).removeprefix("torch."),
            is_encoder_decoder=bool(plain.config.is_encoder_decoder),
        )
        embeddings = plain.get_input_embeddings().weight
        self._vocabulary, self._device = len(embeddings), "cpu" if embeddings.is_meta else embeddings.device
        self._autocast = (name := setup.model_args.get("mixed_precision_dtype")) and torch_dtype(name)
        arguments = inspect.signature(plain.forward).parameters
        self._keeps_logits = "logits_to_keep" in arguments
        self._shortest_cached = compat.shortest_cached_prompt(config)
        self._pads_right = not _follows_longest(config)
        self._pads_left = self._pads_right and not prompt_tokens and _ignores_left_padding(plain, config, arguments)
        plain.generation_config = _without_decoding_settings(plain, config)
        on_cpu = torch.device(self._device).type == "cpu"  # where a lack of memory ends the process
        size = setup.batch_size or (1 if on_cpu else setup.model_args.get("max_batch_size", _BATCH_ON_GPU))
        self._generation, self._scoring = Batcher(1 if config.model_type in _MIX_ROWS else size), Batcher(size)

    def info(self) -> EngineInfo:
        return self._info

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[Completion]:
        pads = self._pads_left or self._info.is_encoder_decoder
        return self._generation.run(
            self._generate,
            sorted(enumerate(prompts), key=lambda each: -len(each[1].tokens)),
            length=lambda each: len(each[1].tokens) + each[1].limit,
            kind=lambda each: (each[1].sampling, pads or len(each[1].tokens)),
        )

    def _generate(self, batch: Sequence[tuple[int, Prompt]]) -> list[Completion]:
        drafts = [Draft(index, prompt, self._info.end_tokens, self._tokenizer) for index, prompt in batch]
        while unfinished := [draft for draft in drafts if draft.completion is None]:
            self._continue(unfinished)
        return [draft.completion for draft in drafts if draft.completion]

    def _continue(self, drafts: list[Draft]) -> None:
        """Generate until all have ended, or until the longest row, which may have ended, has filled the context."""
        rows = [[*draft.prompt.tokens, *draft.tokens] for draft in drafts]
        tokens, mask = self._padded(rows, on_left=not self._info.is_encoder_decoder)
        steps = max(draft.prompt.limit - len(draft.tokens) for draft in drafts)
        if self._info.context and not self._info.is_encoder_decoder:
            steps = min(steps, max(1, self._info.context - tokens.shape[1]))
        with self._inference():
            self._model.generate(
                input_ids=tokens,
                attention_mask=mask,
                max_new_tokens=steps,
                use_cache=tokens.shape[1] >= self._shortest_cached,
                logits_processor=transformers.LogitsProcessorList([ChooseTokens(drafts, drafts[0].prompt.sampling)]),
                stopping_criteria=transformers.StoppingCriteriaList([HasEnded(drafts)]),
            )
        if drafts[0].completion is None and len(drafts[0].prompt.tokens) + len(drafts[0].tokens) == len(rows[0]):
            raise OnsaveError(
                f"{type(self._model).__name__}.generate does not use logits_processor, so it cannot decode as the "
                "benchmark says. Score the model with a command or a function."
            )

    def score(self, requests: Sequence[Choices]) -> list[list[Likelihood]]:
        """Continuations that differ only in their last token share a pass."""
        asked = [[(self._pass_for(each.context, end), tuple(end)) for end in each.continuations] for each in requests]
        passes: dict[_Pass, set[Tokens]] = defaultdict(set)
        for one_pass, continuation in (pair for pairs in asked for pair in pairs if pair[1]):
            passes[one_pass].add(continuation)
        found = self._scoring.run(
            self._score,
            passes.items(),
            length=lambda each: sum(map(len, each[0])),
            kind=lambda each: self._pads_right or len(each[0][0]),
        )
        likelihoods = dict(found)
        return [[likelihoods[pair] if pair[1] else Likelihood(0.0, True) for pair in pairs] for pairs in asked]

    def _pass_for(self, context: Sequence[int], continuation: Sequence[int]) -> _Pass:
        assert context, "the client gives a first token"
        if self._info.is_encoder_decoder:
            return tuple(context), tuple(continuation)
        return (*context, *continuation[:-1]), ()

    def _score(self, batch: Sequence[tuple[_Pass, set[Tokens]]]) -> list[tuple[tuple[_Pass, Tokens], Likelihood]]:
        """Padding is on the right, where no earlier token sees it: not in a window, and not in a recurrent layer."""
        tokens, mask = self._padded([given for (given, _), _ in batch], on_left=False)
        ends = [len(labels or given) for (given, labels), _ in batch]
        if self._info.is_encoder_decoder:
            labels, is_label = self._padded([labels for (_, labels), _ in batch], on_left=False)
            options = {"attention_mask": mask, "labels": labels.where(is_label.bool(), -100)}
        else:
            first = min(end - max(map(len, wanted)) for end, (_, wanted) in zip(ends, batch, strict=True))
            options = {"logits_to_keep": max(ends) - first} if self._keeps_logits else {}
        with self._inference():
            logits = self._model(input_ids=tokens, use_cache=False, **options).logits
        # Counted from the end, because logits may be left out at the start, or added there by a learned prompt.
        offset = logits.shape[1] - max(ends)
        return [
            ((one_pass, each), self._likelihood(row[offset + end - len(each) : offset + end], each))
            for (one_pass, wanted), row, end in zip(batch, logits, ends, strict=True)
            for each in wanted
        ]

    def _likelihood(self, logits: torch.Tensor, tokens: Tokens) -> Likelihood:
        _require_below(logits.shape[-1], tokens)
        wanted = torch.tensor(tokens, device=logits.device)
        total = float(logits.float().log_softmax(-1).gather(1, wanted[:, None]).sum())
        if not math.isfinite(total):
            raise not_finite()
        return Likelihood(total, bool((logits.argmax(-1) == wanted).all()))

    def _padded(self, rows: Sequence[Sequence[int]], on_left: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens and their mask. A row is padded with its first token, so a repetition penalty sees no other."""
        width, tokens, mask = max(map(len, rows)), [], []
        for row in rows:
            _require_below(self._vocabulary, row)
            padding, ones, zeros = [row[0]] * (width - len(row)), [1] * len(row), [0] * (width - len(row))
            tokens.append([*padding, *row] if on_left else [*row, *padding])
            mask.append(zeros + ones if on_left else ones + zeros)
        return torch.tensor(tokens, device=self._device), torch.tensor(mask, device=self._device)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        device = torch.device(self._device).type
        with torch.no_grad(), torch.autocast(device, self._autocast or None, enabled=bool(self._autocast)):
            yield


def _require_below(vocabulary: int, tokens: Sequence[int]) -> None:
    if (token := max(tokens)) >= vocabulary:
        raise OnsaveError(
            f"the tokenizer gives token {token}, and the model has embeddings for {vocabulary}. "
            "Call resize_token_embeddings before training, or use the tokenizer that belongs to the model."
        )


def _follows_longest(config: Any) -> bool:
    """Whether the rotary embeddings of all rows change with the length of the longest, as Phi-3's do."""
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    return any(f"'{kind}'" in rope for kind in ("longrope", "su", "dynamic"))


def _ignores_left_padding(model: Any, config: Any, arguments: Any) -> bool:
    """Whether the mask hides padding from every layer, and from the positions. If not, a batch has one length."""
    if config.model_type in _MASKED_RECURRENT_MODELS:
        return True
    layers = {*(getattr(config, "layer_types", None) or ()), *(getattr(config, "layers_block_type", None) or ())}
    has_other_layers = layers - _MASKED_LAYERS or getattr(config, "attention_chunk_size", None)
    return "position_ids" in arguments and not getattr(model, "_is_stateful", False) and not has_other_layers


def _without_decoding_settings(model: Any, config: Any) -> Any:
    """A generation config that has only what the architecture needs. `ChooseTokens` does the decoding."""
    needed = {"cache_implementation": getattr(config, "cache_implementation", None)}  # Gemma 2 in transformers 4.52
    if model.config.is_encoder_decoder:
        sources = (model.config, model.generation_config)
        starts = (getattr(each, key, None) for key in ("decoder_start_token_id", "bos_token_id") for each in sources)
        needed["decoder_start_token_id"] = next((token for token in starts if token is not None), None)
    return transformers.GenerationConfig(do_sample=False, disable_compile=True, **needed)
