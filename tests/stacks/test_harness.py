"""lm-eval scores a revision in the environment of training."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from onsave.benchmarks.revision import Revision
from tests.support import benchmarks, tiny
from tests.support.recipes import ROOT

pytestmark = [pytest.mark.stacks, pytest.mark.skipif(not find_spec("lm_eval"), reason="this stack has no lm-eval")]


def loss_of(model, row):
    question, answer = (tiny.tokenizer().encode(row[key]) for key in ("question", "answer"))
    ids, labels = torch.tensor([question + answer]), torch.tensor([[-100] * len(question) + answer])
    return model(ids, labels=labels).loss * len(answer)


def test_likelihoods_and_generated_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    shutil.copytree(ROOT / "tests/evaluate/tasks", "tasks")
    model = tiny.save_model(tmp_path / "model", initializer_range=0.2)
    entry = {"name": "lm", "harness": "lm-eval", "task_files": "tasks", "tasks": ["letters", "spell"]}
    job = benchmarks.job_for(entry, tmp_path, Revision(str(model), "", 2, path=model), scheduler="local")

    benchmarks.run(job)

    scores = json.loads((job.folder / "result.json").read_bytes())
    rows = map(json.loads, Path("tasks/letters/test.jsonl").read_text().splitlines())
    losses = torch.stack([loss_of(tiny.model(initializer_range=0.2), row) for row in rows])
    assert scores["letters/perplexity"] == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    assert scores["spell/checksum"] > 0
