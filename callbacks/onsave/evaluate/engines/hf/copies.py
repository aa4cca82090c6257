"""Places the copies of the model on the job's GPUs. Several copies run in a process each, and share the work."""

import math
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger
from onsave.benchmarks.interpreters import require_right_reader
from onsave.evaluate.engines.engine import Choices, Completion, Engine, EngineInfo, Likelihood, Prompt
from onsave.evaluate.engines.setup import EngineSetup, load_tokenizer
from onsave.jobs.processes import exit_with_parent

_SHARE = 64  # the requests that a copy gets at a time, unless its batch is larger

_engine: Engine  # in the process of a copy


@contextmanager
def open_copies(setup: EngineSetup, tokenizer: Any) -> Iterator[Engine]:
    require_right_reader(sys.executable, Path(setup.revision.model))
    if len(places := gpus_of_copies(setup)) == 1:
        yield _load(setup, places[0], tokenizer)
        return
    context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
    pools = [ProcessPoolExecutor(1, context, initializer=exit_with_parent) for _ in places]
    pids = [pool.submit(os.getpid) for pool in pools]
    try:
        started = [pool.submit(_start, setup, gpus, len(places)) for pool, gpus in zip(pools, places, strict=True)]
        infos = [_result_of(future) for future in started]
        yield Copies(pools, infos[0], max(_SHARE, setup.batch_size or setup.model_args.get("max_batch_size", 0)))
    finally:
        for pool, pid in zip(pools, pids, strict=True):
            with suppress(BrokenProcessPool, ProcessLookupError):
                os.kill(pid.result(), signal.SIGKILL)  # it may be in the middle of a long batch
            pool.shutdown(cancel_futures=True)


def gpus_of_copies(setup: EngineSetup) -> list[list[int]]:
    """The GPUs of each copy. Without GPUs there is one copy, which has none."""
    import torch

    if not setup.layout or setup.model_args.get("device") == "cpu":
        return [[]]
    if (gpus := min(setup.layout.gpus, torch.cuda.device_count())) < setup.layout.gpus:
        logger.warning(f"the job has {setup.layout.gpus} GPUs, but torch sees {gpus}.")
    if any(setup.model_args.get(name) for name in ("parallelize", "model_parallel", "device_map")):
        return [list(range(gpus))]
    split = setup.layout.split
    return [list(range(first, first + split)) for first in range(0, gpus - split + 1, split)] or [list(range(gpus))]


class Copies:
    def __init__(self, pools: list[ProcessPoolExecutor], info: EngineInfo, share: int) -> None:
        self._pools, self._info, self._share = pools, info, share

    def info(self) -> EngineInfo:
        return self._info

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[Completion]:
        for indices, completions in self._spread(_generate, prompts, lambda prompt: len(prompt.tokens)):
            yield from (replace(completion, index=indices[completion.index]) for completion in completions)

    def score(self, requests: Sequence[Choices]) -> list[list[Likelihood]]:
        found: dict[int, list[Likelihood]] = {}
        for indices, likelihoods in self._spread(_score, requests, lambda request: len(request.context)):
            found.update(zip(indices, likelihoods, strict=True))
        return [found[index] for index in range(len(requests))]

    def _spread(
        self, work: Callable[[Any], Any], requests: Sequence[Any], length: Callable[[Any], int]
    ) -> Iterator[tuple[list[int], Any]]:
        """Each copy gets requests of similar lengths whenever it is free. Gives their indices, and the results."""
        order = sorted(range(len(requests)), key=lambda index: -length(requests[index]))
        size = max(1, min(self._share, math.ceil(len(order) / len(self._pools))))
        waiting = deque(order[start : start + size] for start in range(0, len(order), size))
        running: dict[Future[Any], tuple[ProcessPoolExecutor, list[int]]] = {}

        def hand_out(pool: ProcessPoolExecutor) -> None:
            if waiting:
                indices = waiting.popleft()
                with _while_alive():
                    running[pool.submit(work, [requests[index] for index in indices])] = pool, indices

        for pool in self._pools:
            hand_out(pool)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                (pool, indices), results = running.pop(future), _result_of(future)
                hand_out(pool)
                yield indices, results


def _result_of(future: Future[Any]) -> Any:
    with _while_alive():
        return future.result()


@contextmanager
def _while_alive() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise OnsaveError(
            "the process of a copy of the model has died, so there is no score. If the log shows no other cause, "
            "the system has killed it for its memory: raise the benchmark's resources: {memory: ...}."
        ) from None


def _load(setup: EngineSetup, gpus: list[int], tokenizer: Any) -> Engine:
    from onsave.evaluate.engines.hf.loading import load_copy
    from onsave.evaluate.engines.hf.model_engine import ModelEngine

    return ModelEngine(load_copy(setup, gpus), tokenizer, setup)


def _start(setup: EngineSetup, gpus: list[int], copies: int) -> EngineInfo:
    import torch

    global _engine
    torch.set_num_threads(max(1, torch.get_num_threads() // copies))
    _engine = _load(setup, gpus, load_tokenizer(setup))
    return _engine.info()


def _generate(prompts: list[Prompt]) -> list[Completion]:
    return list(_engine.generate(prompts))


def _score(requests: list[Choices]) -> list[list[Likelihood]]:
    return _engine.score(requests)
