"""The entry point of a job that runs a harness: the harness asks and grades, and the client answers with an engine."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from onsave.base import versions
from onsave.base.errors import OnsaveError
from onsave.base.files import id_of, write_json, write_text
from onsave.base.logging import logger
from onsave.benchmarks.job import JobInput, choose_layout
from onsave.benchmarks.revision import Revision
from onsave.evaluate.client.channel import answer_harness
from onsave.evaluate.client.client import Client
from onsave.evaluate.client.codec import Codec
from onsave.evaluate.client.options import ClientOptions
from onsave.evaluate.client.text_engine import DecodedEngine, TextEngine
from onsave.evaluate.client.users_server import open_users_server
from onsave.evaluate.engine_choice import start_chosen
from onsave.evaluate.engines.opening import open_engine
from onsave.evaluate.engines.setup import engine_setup, load_tokenizer
from onsave.evaluate.harnesses.harness import Evaluation, Source
from onsave.evaluate.harnesses.registry import HARNESSES
from onsave.evaluate.model_folder import on_disk, scratch_folder
from onsave.evaluate.trained_model import require_usual_code, scored_base
from onsave.scores.items import Answer, keep_items, read_lines
from onsave.scores.method import Method, write_method
from onsave.scores.result import STDERR, TRUNCATED, is_finite, validate_scores

# In the harness's output folder. The scripts that run the harnesses know these names too.
_CONFIG = "config.yaml"
_OPTIONS = "onsave.json"
_ANSWERS = "answers.jsonl"


def run(job_input: JobInput) -> None:
    benchmark, folder = job_input.benchmark, job_input.result.parent
    assert benchmark.harness and benchmark.python, "jobs are built from resolved entries"
    require_usual_code(job_input.revision)
    harness, output = HARNESSES[benchmark.harness], folder / benchmark.harness
    for earlier in [*output.rglob("results_*.json"), output / _ANSWERS]:
        earlier.unlink(missing_ok=True)  # from before the job was requeued
    with scratch_folder(folder) as scratch, ExitStack() as stack:
        local = on_disk(job_input.revision, scratch)
        evaluation = Evaluation(benchmark=benchmark, revision=local, output=output)
        model = _Model(job_input, local, harness.client_options(evaluation), scratch, stack)
        write_text(output / _CONFIG, yaml.safe_dump(harness.config(evaluation), sort_keys=False))
        options = {"samples": benchmark.answers_per_item, "limit": benchmark.limit}
        write_json(output / _OPTIONS, options, versions.HARNESS_FILES, durable=False)
        logger.info(f"running {shlex.join(command := [benchmark.python, str(harness.script), str(output)])}")
        answer_harness(command, lambda: model.client)
        if not (reports := sorted(output.rglob("results_*.json"))):
            raise OnsaveError(f"the harness wrote no results under {output}. See its output above.")
        client, engine = model.client, model.engine.info()
    report = json.loads(reports[-1].read_bytes())
    scores = flatten_scores(harness.scores(benchmark, report))
    sources = harness.sources(benchmark, report)
    method = Method(
        decoding=client.decoding_digest(benchmark.answers_per_item),
        # A harness raises a task's version when it changes how the task is asked or graded.
        grader=id_of({"harness": benchmark.harness, "tasks": report.get("versions")}),
        engine=engine.name,
        dtype=engine.dtype,
        base=scored_base(local, benchmark),
        limit=benchmark.limit,
        directions=_directions(sources),
    )
    write_method(folder, method)
    if client.answers:
        logger.info(f"{client.cut_off:,} of {client.answers:,} answers were cut off at the token limit.")
        scores[TRUNCATED] = client.cut_off / client.answers
    write_text(job_input.result, json.dumps(validate_scores(scores)))
    if (answers := output / _ANSWERS).exists():
        if warning := keep_items(folder, named_answers(answers, sources)):
            logger.warning(warning)
        with suppress(OSError):
            answers.unlink()


class _Model:
    """Each part is loaded when the harness first needs it. So a mistake in a task shows before the weights are read."""

    def __init__(
        self, job_input: JobInput, local: Revision, options: ClientOptions, scratch: Path, stack: ExitStack
    ) -> None:
        self._input, self._options, self._scratch, self._stack = job_input, options, scratch, stack
        layout = choose_layout(job_input.revision, job_input.gpus, job_input.gpu_memory) if job_input.gpus else None
        self._setup = engine_setup(local, layout, job_input.benchmark)

    @cached_property
    def client(self) -> Client:
        return Client(self._codec, self._options, lambda: self.engine)

    @cached_property
    def engine(self) -> TextEngine:
        setup, benchmark = self._setup, self._input.benchmark
        if benchmark.server:
            return self._stack.enter_context(open_users_server(benchmark.server, setup, self._codec, self._scratch))

        def start(name: str) -> TextEngine:
            opened = open_engine(name, setup.revision, setup.layout, benchmark, self._scratch)
            return DecodedEngine(self._stack.enter_context(opened)[0], self._codec)

        return start_chosen(self._input, setup.revision, start)

    @cached_property
    def _codec(self) -> Codec:
        return Codec(load_tokenizer(self._setup), self._options)


def _directions(sources: dict[str, Source]) -> dict[str, Any]:
    return {
        f"{task}/{name}" if len(sources) > 1 else name: "max" if is_higher else "min"
        for task, source in sources.items()
        for name, is_higher in source.higher_is_better.items()
        if isinstance(is_higher, bool)
    }


def flatten_scores(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """One task gives plain metric names, and several `task/metric`."""
    return {
        f"{task}/{name}" if len(tasks) > 1 else name: value
        for task, metrics in tasks.items()
        for name, value in metrics.items()
        if is_finite(value) or not name.endswith(STDERR)  # with one item, the standard error is "N/A" or NaN
    }


def named_answers(file: Path, sources: dict[str, Source]) -> Iterator[Answer]:
    """The answers that the harness's script recorded, with the names of `flatten_scores`.

    With several tasks, an item's id is `task/number`.
    """
    names: dict[str, list[tuple[str, str]]] = {}  # by task. One metric may count for the task and for its group
    for label, source in sources.items():
        prefix = f"{label}/" if len(sources) > 1 else ""
        for task in source.tasks:
            names.setdefault(task, []).extend((key, prefix + name) for key, name in source.metrics.items())
    for answer in read_lines(file):
        task, given = answer["task"], answer["scores"]
        scores = {name: given[key] for key, name in names.get(task, []) if key in given}
        yield {**answer, "id": f"{task}/{answer['id']}" if len(names) > 1 else answer["id"], "scores": scores}


if __name__ == "__main__":
    try:
        run(JobInput.from_env())
    except OnsaveError as error:
        sys.exit(f"error: {error}")
