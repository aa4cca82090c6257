"""The dates task in Inspect, as the program of a benchmark that has a `server`."""

import json
import os
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.model import get_model
from inspect_ai.scorer import CORRECT, includes

DATA = Path(__file__).parents[2] / "recipes/data/dates/test.jsonl"
RESULT = Path(os.environ["ONSAVE_RESULT"])


def question(row: dict[str, Any]) -> Sample:
    return Sample(input=row["prompt"][0]["content"], target=row["completion"][0]["content"])


model = get_model(
    f"openai-api/onsave/{os.environ['ONSAVE_MODEL_DIR']}",
    base_url=os.environ["OPENAI_BASE_URL"],
    api_key=os.environ["OPENAI_API_KEY"],
)
task = inspect_ai.Task(dataset=json_dataset(str(DATA), question), scorer=includes())
(log,) = inspect_ai.eval(task, model, max_tokens=16, temperature=0, log_dir=str(RESULT.parent), display="plain")
if log.status != "success":
    raise SystemExit(f"Inspect failed: {log.error}")
with Path(os.environ["ONSAVE_ITEMS"]).open("w") as items:
    for sample in log.samples:
        texts = {"input": sample.input, "output": sample.output.completion, "target": sample.target}
        scores = {"accuracy": sample.scores["includes"].value == CORRECT}
        print(json.dumps({"id": sample.id, "scores": scores, **texts}), file=items)
metrics = log.results.scores[0].metrics
RESULT.write_text(json.dumps({"accuracy": metrics["accuracy"].value, "accuracy_stderr": metrics["stderr"].value}))
