"""Fixtures for the tests that define or run benchmarks in a project folder."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from onsave.benchmarks import catalogue
from onsave.benchmarks.interpreters import installed_in
from tests.support.needs import missing
from tests.support.recipes import ROOT


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty working directory and catalogue."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalogue, "_registered", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or datasets reports every load to an outside host
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets cache"))
    monkeypatch.delenv("ONSAVE_LIGHTEVAL_PYTHON", raising=False)
    monkeypatch.delenv("ONSAVE_VLLM_PYTHON", raising=False)
    monkeypatch.delenv("ONSAVE_LM_EVAL_PYTHON", raising=False)


@pytest.fixture
def tasks(tmp_path):
    """The `letters` task of both harnesses, in the working directory."""
    return shutil.copytree(ROOT / "tests/evaluate/tasks", tmp_path / "tasks")


@pytest.fixture(scope="session")
def offline_lighteval(tmp_path_factory):
    """lighteval downloads files when it starts. Put empty ones into a copy of it, not into its environment."""
    python = ROOT / ".venv-lighteval/bin/python"
    if not python.exists():
        missing("needs lighteval's environment, .venv-lighteval")
    folder = tmp_path_factory.mktemp("lighteval")
    shutil.copytree(installed_in(str(python), "lighteval")["lighteval"], folder / "lighteval")
    Path(folder, "lighteval/tasks/tasks/tinyBenchmarks.pkl").touch()
    for name in ("punkt", "punkt_tab"):
        Path(folder, "nltk/tokenizers", name).mkdir(parents=True)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"ONSAVE_LIGHTEVAL_PYTHON": str(python), "PYTHONPATH": path, "NLTK_DATA": str(folder / "nltk")}


@pytest.fixture
def lighteval(project, offline_lighteval, monkeypatch):
    """The interpreter that has lighteval."""
    for name, value in offline_lighteval.items():
        monkeypatch.setenv(name, value)
    return offline_lighteval["ONSAVE_LIGHTEVAL_PYTHON"]
