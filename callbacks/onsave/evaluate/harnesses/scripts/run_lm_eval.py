"""Runs `lm-eval run` on the config in a folder, with a server as its model, several samples, and no reasoning graded.

The prompts, filters, metrics and standard errors stay lm-eval's own.
"""

import runpy
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial, partialmethod
from statistics import fmean
from typing import Any

import jinja2
from lm_eval import evaluator, tasks, utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from onsave_answers import (
    SEED,
    THINK_END,
    close_process_group,
    final_answer,
    finite_scores,
    has_reasoning,
    is_number,
    likeliest,
    may_have_stopped_too_early,
    output_of,
    read_input,
    seed_of,
    write_items,
)
from onsave_client import Client, Question


class ServedLM(TemplateLM):
    """Its arguments are those of lm-eval's vllm model that concern prompts and answers."""

    tokenizer_name = ""  # only names a cache, which is not used

    def __init__(
        self,
        pretrained: str,
        tokenizer: str | None = None,
        tokenizer_revision: str | None = None,
        trust_remote_code: bool = False,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        max_gen_toks: int = 256,
        seed: int = SEED,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        think_end_token: str | int = THINK_END,
        truncation_side: str = "left",
        **for_the_engine: Any,
    ) -> None:
        from transformers import AutoTokenizer

        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(
            tokenizer or pretrained, revision=tokenizer_revision, trust_remote_code=trust_remote_code
        )
        think_end = think_end_token if isinstance(think_end_token, str) else self.tokenizer.decode(think_end_token)
        self._client = Client(OPTIONS["server"], FOLDER, self.tokenizer, seed, think_end)
        self._add_bos, self._prefix, self._max_tokens = add_bos_token, prefix_token_id, max_gen_toks
        self._missing_bos = (self.tokenizer.bos_token or "") if add_bos_token and not self._client.adds_bos else ""
        self._truncation_side = truncation_side
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = {**(chat_template_args or {}), **thinking}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return next(id for id in (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id) if id is not None)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            bos = self.tokenizer.bos_token
            add_special_tokens = self._add_bos is not False and not (bos and string.startswith(bos))
        text = self._with_bos(string) if add_special_tokens else string
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _with_bos(self, text: str) -> str:
        """`add_bos_token` does not reach the server's tokenizer, so the token is written into the text."""
        return self._missing_bos + text.removeprefix(self._missing_bos)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        try:
            return self._client.render(chat_history, add_generation_prompt, **self._template_args)
        except jinja2.TemplateError:  # as lm-eval's own models do
            print("warning: the chat template refused the messages, so the system prompt is left out.")
            without_system = [message for message in chat_history if message["role"] != "system"]
            return self._client.render(without_system, add_generation_prompt, **self._template_args)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[list[str]]:
        """Unlike lm-eval's models, it gives a list of samples for each request."""
        samples, questions = OPTIONS["samples"], []
        repeats: Counter[str] = Counter()  # a task with `repeats` lists a request several times
        for request in requests:
            sampling = dict(normalize_gen_kwargs(request.args[1], self._max_tokens))
            del sampling["do_sample"]  # the temperature is 0 if this is off
            stop, max_tokens = sampling.pop("until"), sampling.pop("max_gen_toks")
            if self._add_bos is False:
                sampling["add_special_tokens"] = False
            prompt = self._with_bos(self._shortened(request.args[0], max_tokens))
            item = f"{request.task_name} {request.doc_id}"
            first = repeats[item]
            repeats[item] += samples
            questions += [Question(prompt, item, first + n, max_tokens, stop, sampling) for n in range(samples)]
        answers = self._client.generate(questions)
        return [answers[start : start + samples] for start in range(0, len(answers), samples)]

    def _shortened(self, prompt: str, max_tokens: int) -> str:
        """lm-eval's models drop tokens of a prompt that leaves no room for the answer."""
        room = (self._client.context or 0) - max_tokens
        if room <= 0 or len(tokens := self.tok_encode(prompt)) <= room:
            return prompt
        print(f"warning: a prompt of {len(tokens):,} tokens is shortened to {room:,}, to leave room for the answer.")
        head = {"left": 0, "middle": room // 2, "right": room}[self._truncation_side]
        return self.tokenizer.decode(tokens[:head] + tokens[len(tokens) - room + head :])

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._client.likelihoods([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        length, owners, windows = (self._client.context or 2048) - 2, [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, length, context_len=1):
                owners.append(index)
                windows.append(utils.make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._client.likelihoods(windows), strict=True):
            totals[index] += logprob
        return totals


def sample_in_process(model: Any, generate: Callable[..., list[str]], requests: list[Any]) -> list[list[str]]:
    import torch

    prompts = [request.args[0] for request in requests]
    stops = [normalize_gen_kwargs(request.args[1])["until"] for request in requests]
    asked, rounds = list(requests), []
    for sample in range(OPTIONS["samples"]):
        if (seed := seed_of(sample, model.rank, model.world_size)) != SEED:  # lm-eval has set that one
            torch.manual_seed(seed)
        texts = generate(asked)
        # With the user's think_end_token, lm-eval has removed the reasoning itself. It is not the default, because
        # it strips white space from every answer, and grades unfinished reasoning.
        if not model.think_end_token:
            again = [index for index, text in enumerate(texts) if must_repeat_without_stops(asked[index], text)]
            for index in again:  # for the later samples too
                asked[index] = copy(asked[index])
                asked[index].arguments = (prompts[index], {**asked[index].args[1], "until": []})
            if again or model.world_size > 1:  # all ranks must call it equally often, and with a request
                for index, text in zip(again, generate([asked[index] for index in again or [0]]), strict=False):
                    texts[index] = text
            texts = [final_answer(*given) for given in zip(prompts, texts, stops, strict=True)]
        rounds.append(texts)
    return [list(samples) for samples in zip(*rounds, strict=True)]


def must_repeat_without_stops(request: Any, text: str) -> bool:
    prompt, options = request.args[0], normalize_gen_kwargs(request.args[1])
    if options["do_sample"]:
        # A repeat is a new sample. Repeating only those that gave no answer would raise the score.
        return bool(options["until"]) and has_reasoning(prompt, text)
    return may_have_stopped_too_early(prompt, text, options["until"])


class SampledTask:
    """Makes a task grade each sample alone. An item's score is their mean, so standard errors are over items."""

    def __init__(self, name: str, task: Any) -> None:
        self._name = name
        self._task, self._filter, self._grade = task, task.apply_filters, task.process_results
        self._aggregations: dict[str, Any] = {}  # the task's own, of the metrics for which they are replaced
        self._answers: list[list[Any]] = []
        self._origins: dict[int, tuple[int, str]] = {}  # the id() of a filtered answer -> its item and its filter
        self._scores: dict[int, list[dict[str, Any]]] = {}  # by item and sample
        task.apply_filters, task.process_results = self.apply_filters, self.process_results

    def apply_filters(self) -> None:
        requests = self._task.instances
        answers = [request.resps for request in requests]  # by request, repeat and sample
        filtered: list[dict[str, list[Any]]] = [{} for _ in requests]  # by request, filter and sample
        has_samples = any(isinstance(repeats[0], list) for repeats in answers)  # a likelihood is a tuple or a number
        for sample in range(OPTIONS["samples"] if has_samples else 1):
            for request, repeats in zip(requests, answers, strict=True):
                request.resps = [samples[sample] if isinstance(samples, list) else samples for samples in repeats]
            self._filter()
            for request, by_filter in zip(requests, filtered, strict=True):
                for name, answer in request.filtered_resps.items():
                    by_filter.setdefault(name, []).append(answer)
        for request, by_filter in zip(requests, filtered, strict=True):
            request.filtered_resps = by_filter
            self._origins |= {id(samples): (request.doc_id, name) for name, samples in by_filter.items()}
        self._answers = answers

    def process_results(self, doc: Any, results: list[list[Any]]) -> dict[str, Any]:
        graded = [self._grade(doc, list(answers)) for answers in zip(*results, strict=True)]
        if results and id(results[0]) in self._origins:
            item, filter_name = self._origins[id(results[0])]  # lm-eval passes neither
            for scores, metrics in zip(self._scores.setdefault(item, [{} for _ in graded]), graded, strict=True):
                scores |= {f"{name},{filter_name}": value for name, value in metrics.items()}
        names = dict.fromkeys(name for metrics in graded for name in metrics)
        return {name: self._combine(name, [metrics[name] for metrics in graded if name in metrics]) for name in names}

    def _combine(self, metric: str, values: list[Any]) -> Any:
        if len(values) == 1:
            return values[0]
        if all(map(is_number, values)):
            return fmean(values)
        # A metric such as BLEU has no number for one answer. Compute it over all items, once for each sample.
        aggregate = self._aggregations.setdefault(metric, self._task.aggregation()[metric])
        combined = {**self._task.aggregation(), metric: lambda items: fmean(map(aggregate, zip(*items, strict=True)))}
        self._task.aggregation = lambda: combined
        return values

    def items(self) -> Iterator[dict[str, Any]]:
        by_item: dict[int, list[tuple[Any, list[Any]]]] = {}
        for request, repeats in zip(self._task.instances, self._answers, strict=True):
            # lm-eval repeats a rank's last request, so that all ranks have equally many.
            by_item.setdefault(request.doc_id, []).append((request, repeats[: request.repeats]))
        for item, samples in self._scores.items():
            first, given = by_item[item][0][0], [answer for _, repeats in by_item[item] for answer in repeats]
            shared = {"id": item, "task": self._name, "input": first.args[0], **self._about(first.doc, given)}
            generated = [answers for answers in given if isinstance(answers, list)]
            for sample, scores in enumerate(samples):
                output = {"output": output_of([answers[sample] for answers in generated])} if generated else {}
                yield {**shared, **output, "sample": sample, "scores": finite_scores(scores)}

    def _about(self, doc: Any, given: list[Any]) -> dict[str, Any]:
        """The target, the question without a chat template or examples, and the likeliest choice."""
        target, question = self._task.doc_to_target(doc), self._task.doc_to_text(doc)
        if self._task.OUTPUT_TYPE != "multiple_choice":
            return {"target": target, "_question": question}
        choices = self._task.doc_to_choice(doc)
        target = choices[target] if isinstance(target, int) and 0 <= target < len(choices) else target
        likelihoods = [loglikelihood for loglikelihood, _ in given]
        return {"target": target, "_question": [question, choices], **likeliest(choices, likelihoods)}


def tasks_in(task_dict: dict[Any, Any]) -> dict[str, Any]:
    """By name. lm-eval 0.4.11, which axolotl pins, nests the tasks in their groups."""
    if isinstance(task_dict.get("tasks"), dict):
        return task_dict["tasks"]
    parts = (tasks_in(each) if isinstance(each, dict) else {name: each} for name, each in task_dict.items())
    return {name: task for part in parts for name, task in part.items()}


def fewest_items(task_dict: dict[Any, Any]) -> int:
    counts = [len(task.eval_docs) for task in tasks_in(task_dict).values()]
    return min(*counts, CONFIG.get("limit", sys.maxsize))


def evaluate(original: Callable[..., Any], lm: Any, task_dict: Any, **arguments: Any) -> Any:
    if lm.world_size > 1 and fewest_items(task_dict) < lm.world_size:  # lm-eval fails on a rank that gets no item
        if lm.rank:
            return None  # as lm-eval does on these ranks
        print(f"warning: a task has fewer items than the {lm.world_size} copies of the model, so only one is used.")
        lm._world_size = 1
    if not isinstance(lm, ServedLM):
        lm.generate_until = partial(sample_in_process, lm, lm.generate_until)
    sampled = [SampledTask(name, task) for name, task in tasks_in(task_dict).items()]
    results = original(lm=lm, task_dict=task_dict, **arguments)
    write_items(FOLDER, (item for task in sampled for item in task.items()))
    return results


def skip_index_of_built_in_tasks() -> None:
    """That index parses over ten thousand files in every job, which takes longer than scoring a small model."""
    own = tasks.TaskManager(include_path=CONFIG["include_path"], include_defaults=False)
    if set(CONFIG["tasks"]) <= set(own.all_subtasks):  # a group or a tag may include built-in tasks
        tasks.TaskManager.__init__ = partialmethod(tasks.TaskManager.__init__, include_defaults=False)


if __name__ == "__main__":
    FOLDER, CONFIG, OPTIONS = read_input()
    register_model("onsave-server")(ServedLM)
    evaluator.evaluate = partial(evaluate, evaluator.evaluate)
    if "include_path" in CONFIG:
        skip_index_of_built_in_tasks()
    sys.argv[1:] = ["run", "--config", str(FOLDER / "config.yaml")]
    runpy.run_module("lm_eval", run_name="__main__")
    close_process_group()
