"""A lighteval task: rewrite a date as YYYYMMDD."""

from pathlib import Path
from typing import Any

from lighteval.metrics.metrics import Metrics
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc


def question(row: dict[str, Any], task_name: str) -> Doc:
    answer = row["completion"][0]["content"]
    return Doc(task_name=task_name, query=row["prompt"][0]["content"], choices=[answer], gold_index=0)


TASKS_TABLE = [
    LightevalTaskConfig(
        name="dates",
        prompt_function=question,
        hf_repo=str(Path(__file__).parents[2] / "recipes/data/dates"),
        hf_subset="default",
        hf_avail_splits=["train", "test"],
        evaluation_splits=["test"],
        few_shots_split="train",
        generation_size=10,
        stop_sequence=["\n"],
        metrics=[Metrics.exact_match],
    )
]
