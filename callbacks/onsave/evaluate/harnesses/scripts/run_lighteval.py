"""Runs lighteval on the config in a folder, with a server as its model, several samples, and no reasoning graded.

The prompts, metrics and standard errors stay lighteval's own.
"""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from lighteval.logging.evaluation_tracker import EvaluationTracker
from lighteval.metrics import apply_metric
from lighteval.models.abstract_model import LightevalModel, ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.models.transformers.transformers_model import TransformersModelConfig
from lighteval.pipeline import ParallelismManager, Pipeline, PipelineParameters
from lighteval.tasks.prompt_manager import PromptManager
from lighteval.tasks.requests import Doc, SamplingMethod
from onsave_answers import (
    SEED,
    close_process_group,
    final_answer,
    finite_scores,
    is_number,
    likeliest,
    output_of,
    read_input,
    seed_of,
    write_items,
)
from onsave_client import Client, Question
from transformers import AutoTokenizer

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}


def token_limit(doc: Doc, max_new_tokens: int | None) -> int | None:
    """Some tasks write "no limit" as -1. lighteval's transformers model would then answer with one token."""
    limit = max_new_tokens or doc.generation_size
    return None if limit == -1 else limit


class ServedConfig(ModelConfig):
    """The settings of lighteval's vllm model that concern prompts and answers."""

    tokenizer: str | None = None
    trust_remote_code: bool = False
    override_chat_template: bool = False
    add_special_tokens: bool = True
    pairwise_tokenization: bool = False
    seed: int = SEED


class ServedModel(LightevalModel):
    tokenizer: Any = None
    add_special_tokens = True
    max_length: int | None = None

    def __init__(self, config: ServedConfig) -> None:
        self.config, self.add_special_tokens = config, config.add_special_tokens
        self.tokenizer = AutoTokenizer.from_pretrained(
            config.tokenizer or config.model_name, trust_remote_code=config.trust_remote_code
        )
        self._cache = SimpleNamespace(_init_registry=lambda registry: None)  # the pipeline expects one
        self._prompts = PromptManager(config.override_chat_template, self.tokenizer, config.system_prompt)
        seed = config.seed if config.generation_parameters.seed is None else config.generation_parameters.seed
        self._client = Client(OPTIONS["server"], FOLDER, self.tokenizer, seed)
        self.max_length = self._client.context

    def greedy_until(self, docs: list[Doc]) -> list[ModelResponse]:
        return [samples[0] for samples in self.sample(docs, 1)]

    def sample(self, docs: list[Doc], samples: int) -> list[list[ModelResponse]]:
        """For each item, `samples` responses. Each has as many answers as the task's metrics need, usually one."""
        parameters, questions = self.config.generation_parameters, []
        sampling = parameters.model_dump(include=_SAMPLING, exclude_none=True)
        sampling |= {"min_tokens": parameters.min_new_tokens}
        if not (self.add_special_tokens or self._prompts.use_chat_template):  # a server adds none to a chat
            sampling["add_special_tokens"] = False
        prompts = [self._prompt(doc) for doc in docs]
        for doc, prompt in zip(docs, prompts, strict=True):
            # As in lighteval's own models, a task's stop strings are for prompts without a chat template.
            stop = parameters.stop_tokens or ([] if self._prompts.use_chat_template else doc.stop_sequences or [])
            max_tokens, item = token_limit(doc, parameters.max_new_tokens), f"{doc.task_name} {doc.id}"
            count = samples * doc.num_samples
            questions += [Question(prompt, item, number, max_tokens, stop, sampling) for number in range(count)]
        answers = iter(self._client.generate(questions))
        return [
            [ModelResponse(input=prompt, text=[next(answers) for _ in range(doc.num_samples)]) for _ in range(samples)]
            for doc, prompt in zip(docs, prompts, strict=True)
        ]

    def loglikelihood(self, docs: list[Doc]) -> list[ModelResponse]:
        prompts, pairwise = [self._prompt(doc) for doc in docs], self.config.pairwise_tokenization
        tokens = [self.tok_encode_pair(text, doc.choices, pairwise) for doc, text in zip(docs, prompts, strict=True)]
        results = iter(self._client.likelihoods([pair for own in tokens for pair in zip(*own, strict=True)]))
        responses = []
        for prompt, (contexts, choices) in zip(prompts, tokens, strict=True):
            logprobs, is_greedy = map(list, zip(*(next(results) for _ in choices), strict=True))
            inputs = {"input": prompt, "input_tokens": contexts, "output_tokens": choices}
            responses.append(ModelResponse(**inputs, logprobs=logprobs, argmax_logits_eq_gold=is_greedy))
        return responses

    def loglikelihood_rolling(self, docs: list[Doc]) -> list[ModelResponse]:
        sys.exit("error: lighteval's perplexity tasks cannot be run through a server. Set backend: hf.")

    def _prompt(self, doc: Doc) -> str:
        if self._prompts.use_chat_template:
            return self._client.render(self._prompts.prepare_prompt_api(doc))
        return self._prompts.prepare_prompt(doc)


def sample_in_process(model: Any, docs: list[Doc], samples: int) -> list[list[ModelResponse]]:
    settings = model.generation_config_dict
    settings["output_scores"] = False  # nothing reads them, and a long answer's take gigabytes
    stop = settings.pop("stop_strings", None) or ()  # `generate` would need the tokenizer for them
    if settings.get("temperature"):
        settings["do_sample"] = True
    max_tokens = settings.pop("max_new_tokens", None)  # as a setting of the model, it truncates the prompt
    for doc in docs:
        doc.generation_size = token_limit(doc, max_tokens)
    prompts, rounds = [model.prompt_manager.prepare_prompt(doc) for doc in docs], []
    for sample in range(samples):
        torch.manual_seed(seed_of(sample, model.accelerator.process_index, model.accelerator.num_processes))
        rounds.append(model.greedy_until(docs))
    # Not `text_post_processed`: some metrics ignore it.
    return [
        [replace(response, text=[final_answer(prompt, text, stop) for text in response.text]) for response in responses]
        for prompt, responses in zip(prompts, zip(*rounds, strict=True), strict=True)
    ]


def agreed_batch_size(model: Any, find: Callable[..., int], **arguments: Any) -> int:
    """The smallest batch size of all ranks. lighteval finds one on each rank, but gathers only equal batches."""
    try:
        size = find(**arguments)
    except RuntimeError as error:
        if "No executable batch size" not in str(error):
            raise
        size = 1  # may still fit: the search keeps the logits of all positions, and generation does not
    return int(model.accelerator.gather(torch.tensor([size], device=model.device)).min())


class SampledPipeline(Pipeline):
    """Grades each sample alone. An item's score is their mean, so standard errors are over items."""

    def _run_model_sync(self) -> dict[SamplingMethod, list[ModelResponse]]:
        # The cache would repeat the first sample, confuse the items of two splits, and be written by all ranks at once.
        self.model._cache = None
        if not isinstance(self.model, ServedModel):
            self.model._get_batch_size = partial(agreed_batch_size, self.model, self.model._get_batch_size)
        self._samples: list[list[ModelResponse]] = []
        self._generative_docs = self.sampling_docs.pop(SamplingMethod.GENERATIVE, [])
        if self._generative_docs and isinstance(self.model, ServedModel):
            self._samples = self.model.sample(self._generative_docs, OPTIONS["samples"])
        elif self._generative_docs:
            self._samples = sample_in_process(self.model, self._generative_docs, OPTIONS["samples"])
        return super()._run_model_sync()

    def _compute_metrics(self, sampling_method_responses: dict[SamplingMethod, list[ModelResponse]]) -> None:
        super()._compute_metrics(sampling_method_responses)
        details = self.evaluation_tracker.details_logger.details
        answers = [(one.doc, [one.model_response], [one.metric]) for own in details.values() for one in own]
        for name, task in self.tasks_dict.items():
            items = [
                item for item in zip(self._generative_docs, self._samples, strict=True) if item[0].task_name == name
            ]
            docs = [doc for doc, _ in items]
            metrics = [metric for metric in task.metrics if metric.category == SamplingMethod.GENERATIVE]
            rounds = zip(*(samples for _, samples in items), strict=True)
            graded = [apply_metric(responses=list(responses), docs=docs, metrics=metrics) for responses in rounds]
            for (doc, samples), own in zip(items, zip(*graded, strict=True), strict=True):
                scores = {metric: mean_of(metric, [sample[metric] for sample in own]) for metric in own[0]}
                self.evaluation_tracker.metrics_logger.log(name, scores)
                self.evaluation_tracker.details_logger.log(name, doc, samples[0], scores)
                answers.append((doc, samples, list(own)))
        write_items(FOLDER, self._items(answers))

    def _items(self, answers: list[tuple[Doc, list[ModelResponse], list[dict[str, Any]]]]) -> Iterator[dict[str, Any]]:
        """lighteval numbers each split from 0. So a number that comes again gets a suffix, as in `7-2`."""
        names: dict[int, str] = {}
        for docs in self.documents_dict.values():  # shuffled, but always in the same way
            seen: Counter[str] = Counter()
            for doc in docs:
                seen[doc.id] += 1
                names[id(doc)] = doc.id if seen[doc.id] == 1 else f"{doc.id}-{seen[doc.id]}"
        for doc, responses, graded in answers:
            yield from items_of(names[id(doc)], doc, responses, graded)


def items_of(
    name: str, doc: Doc, responses: list[ModelResponse], graded: list[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    golds = doc.get_golds() if doc.choices and doc.gold_index not in (None, -1) else [None]
    for sample, (response, metrics) in enumerate(zip(responses, graded, strict=True)):
        output = (
            {"output": output_of(response.text)} if response.text else likeliest(doc.choices or [], response.logprobs)
        )
        yield {
            "id": name,
            "task": doc.task_name,
            "sample": sample,
            "input": response.input or doc.query,
            "_question": [doc.query, doc.choices],
            "target": golds[0] if len(golds) == 1 else golds,
            **output,
            "scores": finite_scores(metrics),
        }


def mean_of(metric: str, values: list[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if not all(map(is_number, values)):
        sys.exit(f'error: lighteval\'s metric "{metric}" gives no number for a single answer. Remove samples.')
    return fmean(values)


def main() -> None:
    if OPTIONS["server"]:
        launcher, model = ParallelismManager.CUSTOM, {"model": ServedModel(ServedConfig(**CONFIG["model_parameters"]))}
    else:
        launcher = ParallelismManager.ACCELERATE
        model = {"model_config": TransformersModelConfig(**CONFIG["model_parameters"])}
    parameters = PipelineParameters(launcher, remove_reasoning_tags=False, **CONFIG["pipeline_parameters"])
    pipeline = SampledPipeline(
        ",".join(CONFIG["tasks"]), parameters, EvaluationTracker(str(FOLDER), save_details=False), **model
    )
    pipeline.evaluate()
    pipeline.show_results()
    pipeline.save_and_push_results()
    close_process_group()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, force=True)
    FOLDER, CONFIG, OPTIONS = read_input()
    main()
