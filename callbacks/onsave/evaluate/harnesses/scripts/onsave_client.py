"""The client through which both harnesses use a job's server.

The harnesses' own clients send the same seed for every sample, do not tell which answers were cut off, and grade a
failed request as a wrong answer. Here a request that keeps failing ends the process.
"""

import asyncio
import json
import os
import sys
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from onsave_answers import SEED, THINK_END, THINK_START, final_answer, may_have_stopped_too_early

Json = dict[str, Any]

_ATTEMPTS = 3
_PROGRESS_SECONDS = 60
_STALL_SECONDS = 2 * 3600  # without any answer. One request may take longer: it waits for the others
_OUTSIDE_OPENAI_API = ("top_k", "min_p", "repetition_penalty")


class RequestFailed(Exception):
    pass


@dataclass(frozen=True)
class Question:
    prompt: str
    item: str  # with `sample`, it decides the seed
    sample: int
    max_tokens: int | None  # None: the rest of the context
    stop: Sequence[str]
    sampling: Json  # under vLLM's names


class Client:
    def __init__(
        self, server: Json, folder: Path, tokenizer: Any, seed: int = SEED, think_end: str = THINK_END
    ) -> None:
        self.context: int | None = server["context"]
        self._server, self._folder, self._tokenizer = server, folder, tokenizer
        self._seed, self._think_end = seed, think_end
        self._chats: dict[str, list[Json]] = {}  # the messages behind each rendered prompt
        self._counts = {"answers": 0, "truncated": 0}
        self._refused_keys: Sequence[str] = ()
        self.adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]

    def render(self, messages: list[Json], add_generation_prompt: bool = True, **template_args: Any) -> str:
        """The prompt as text. It is later sent as a chat, unless it needs more than that part of the API has."""
        prompt = self._tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **template_args,
        )
        if add_generation_prompt and not template_args:
            self._chats[prompt] = messages
        return prompt

    def generate(self, questions: Sequence[Question]) -> list[str]:
        """The part of each answer that is graded."""
        answers = self._map(self._answer, questions)
        if self._counts["answers"]:
            (self._folder / "answers.json").write_text(json.dumps({"format": 1, **self._counts}))
        return answers

    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """For the tokens of each context and continuation: the log-likelihood, and whether it is the greedy one."""
        return self._map(self._likelihood, pairs)

    async def _answer(self, question: Question) -> str:
        prompt, stop, end = question.prompt, [word for word in question.stop if word], self._think_end
        text, is_cut_off = await self._complete(question, stop)
        if not is_cut_off and may_have_stopped_too_early(prompt, text, stop, end):
            text, is_cut_off = await self._complete(question, [])
        answer = final_answer(prompt, text, stop, end)
        self._counts["answers"] += 1
        self._counts["truncated"] += is_cut_off and answer == final_answer(prompt, text, (), end)
        return answer

    async def _complete(self, question: Question, stop: list[str]) -> tuple[str, bool]:
        """The model's text, and whether it reached the token limit."""
        sampling = {"temperature": 0, **question.sampling}
        extra = {key: sampling[key] for key in _OUTSIDE_OPENAI_API if key in sampling}
        body = {
            **sampling,
            "max_tokens": self._max_tokens(question),
            "stop": stop or None,
            "seed": (zlib.crc32(f"{self._seed} {question.item}".encode()) + question.sample) % 2**31,
            # `transformers serve` samples only if this says so. Other servers ignore it.
            "generation_config": json.dumps({"do_sample": sampling["temperature"] > 0, **extra}),
        }
        if messages := self._chats.get(question.prompt):
            choice = await self._post("chat/completions", {**body, "messages": messages})
            text = self._with_reasoning(choice["message"])
        else:
            keeps_bos = not self.adds_bos or sampling.get("add_special_tokens") is False
            prompt = question.prompt if keeps_bos else question.prompt.removeprefix(self._tokenizer.bos_token)
            choice = await self._post("completions", {**body, "prompt": prompt})
            text = choice["text"]
        if choice.get("finish_reason") not in ("stop", "length", "tool_calls"):
            raise RequestFailed(f"the answer was not finished: {choice!r:.300}")
        return text, choice["finish_reason"] == "length"

    def _max_tokens(self, question: Question) -> int | None:
        if not self.context:
            return question.max_tokens
        adds_tokens = question.prompt not in self._chats
        length = len(self._tokenizer.encode(question.prompt, add_special_tokens=adds_tokens))
        if length >= self.context:
            raise RequestFailed(
                f"a prompt has {length:,} tokens, and the server takes {self.context:,} with the answer. "
                "Use fewer examples, or raise max_model_len in model_args if the model has a longer context."
            )
        return min(question.max_tokens or self.context, self.context - length)

    def _with_reasoning(self, message: Json) -> str:
        """A server may move the reasoning to a field of its own. Put it back, so that all answers look alike."""
        content = message.get("content") or ""
        if (reasoning := message.get("reasoning_content") or message.get("reasoning")) is None:
            return content
        return THINK_START + reasoning + (self._think_end + content if content else "")

    async def _likelihood(self, pair: tuple[list[int], list[int]]) -> tuple[float, bool]:
        tokens = pair[0] + pair[1]
        tokens = tokens[-(self.context - 1) :] if self.context else tokens  # the server must generate one more
        body = {"prompt": tokens, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        advice = "This task needs the likelihoods of prompts, which not every server gives. Use vLLM or backend: hf."
        try:
            found = (await self._post("completions", body)).get("logprobs") or {}
        except RequestFailed as error:
            raise RequestFailed(f"{error}\n{advice}") from None
        if len(found.get("token_logprobs") or []) < len(tokens):
            raise RequestFailed(f"the answer has no logprobs for the prompt.\n{advice}")
        continuation = slice(len(tokens) - len(pair[1]), len(tokens))
        own, best = found["token_logprobs"][continuation], found["top_logprobs"][continuation]
        return sum(own), all(logprob >= max(top.values()) for logprob, top in zip(own, best, strict=True))

    async def _post(self, route: str, body: Json) -> Json:
        """The first choice in the server's answer."""
        body = {"model": self._server["model"], **body}
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt)
            sent = {key: value for key, value in body.items() if value is not None and key not in self._refused_keys}
            try:
                async with self._session.post(f"{self._server['url']}/{route}", json=sent) as response:
                    status, text = response.status, await response.text()
            except aiohttp.ClientError as error:
                failure = repr(error)
                continue
            failure = f"status {status}: {text:.500}"
            if status == 200:
                try:
                    return json.loads(text)["choices"][0]
                except (ValueError, LookupError, TypeError):
                    break
            if status == 422 and "Unexpected fields" in text:
                self._refused_keys = _OUTSIDE_OPENAI_API  # `transformers serve` takes them from `generation_config`
            elif status < 500 and status != 429:
                break
        raise RequestFailed(failure)

    def _map(self, ask: Callable[[Any], Awaitable[Any]], inputs: Sequence[Any]) -> list[Any]:
        try:
            return asyncio.run(self._ask_all(ask, inputs)) if inputs else []
        except RequestFailed as error:
            sys.exit(f"error: a request to the server failed, so there is no score: {error}")

    async def _ask_all(self, ask: Callable[[Any], Awaitable[Any]], inputs: Sequence[Any]) -> list[Any]:
        waiting, results, last_answer = iter(enumerate(inputs)), {}, time.monotonic()

        async def work() -> None:
            nonlocal last_answer
            for index, given in waiting:
                results[index] = await ask(given)
                last_answer = time.monotonic()

        async with self._open_session() as self._session:
            workers = {asyncio.ensure_future(work()) for _ in range(min(self._server["in_flight"], len(inputs)))}
            try:
                while len(results) < len(inputs):
                    done, _ = await asyncio.wait(workers, timeout=_PROGRESS_SECONDS, return_when="FIRST_EXCEPTION")
                    for worker in done:
                        worker.result()
                    print(f"onsave: {len(results):,} of {len(inputs):,} requests are answered", flush=True)
                    if time.monotonic() - last_answer > _STALL_SECONDS:
                        raise RequestFailed(f"nothing was answered for {_STALL_SECONDS // 3600} hours.")
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
        return [results[index] for index in range(len(inputs))]

    def _open_session(self) -> aiohttp.ClientSession:
        """It has no limits of its own, and does not use a proxy."""
        path = self._server["socket"]
        return aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(path, limit=0) if path else aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {os.environ['ONSAVE_SERVER_KEY']}"},
            timeout=aiohttp.ClientTimeout(total=None),
        )
