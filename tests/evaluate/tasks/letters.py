"""A lighteval task whose score is a checksum of the answers, so that any change to model or prompt shows."""

import zlib
from pathlib import Path

import numpy as np
from lighteval.metrics.metrics_sample import SampleLevelComputation
from lighteval.metrics.utils.metric_utils import SampleLevelMetric
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc, SamplingMethod


class Checksum(SampleLevelComputation):
    def compute(self, doc, model_response, **_):
        with Path("answers.txt").open("a") as answers:
            print(doc.query, model_response.text[0], sep=":", file=answers)
        return zlib.crc32(model_response.text[0].encode()) % 1000


def question(row, task_name):
    return Doc(task_name=task_name, query=row["question"], choices=[row["answer"]], gold_index=0)


CHECKSUM = SampleLevelMetric(
    metric_name="checksum",
    higher_is_better=True,
    category=SamplingMethod.GENERATIVE,
    sample_level_fn=Checksum(),
    corpus_level_fn=np.mean,
)
TASKS_TABLE = [
    LightevalTaskConfig(
        name="letters",
        prompt_function=question,
        hf_repo=str(Path(__file__).with_name("letters")),
        hf_subset="default",
        hf_avail_splits=["test"],
        evaluation_splits=["test"],
        few_shots_split="test",
        generation_size=6,
        stop_sequence=[],
        metrics=[CHECKSUM],
    )
]
