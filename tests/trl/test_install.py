"""The main job, with onsave installed outside the checkout."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.needs import missing
from tests.support.recipes import BENCHMARK, BIN, ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(project, tmp_path, hub, source):
    uv = shutil.which("uv", path=BIN) or shutil.which("uv")
    if not uv or not shutil.which("git"):
        missing("needs uv and git")
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    shutil.copytree(ROOT / "callbacks", clone / "callbacks", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    offline = ["--offline", "--no-cache", "--no-build-isolation", "--python", venv / "bin/python"]

    run(sys.executable, "-m", "venv", "--without-pip", venv)
    [packages] = venv.glob("lib/*/site-packages")
    # The libraries of this environment, without its path files: so without its onsave, and without its hook.
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        run(uv, "build", *offline, "--out-dir", tmp_path / "dist", clone)  # by way of a source distribution
        [requirement] = tmp_path.glob("dist/*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["commit", "-m", "A release"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments, cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    run(uv, "pip", "install", *offline, "--no-deps", requirement)
    shutil.rmtree(clone)

    python = venv / "bin/python"
    assert run(python, "-c", "import onsave; print(onsave.__file__)").stdout.startswith(str(packages))
    assert (packages / "onsave/py.typed").exists()
    recipe = project.recipe(hub_model_id="acme/tiny", benchmarks=[BENCHMARK], onsave={"scheduler": "local"})
    run(python, BIN / "trl", "sft", "--config", recipe)
    assert {step: entry["benchmarks"]["echo"]["state"] for step, entry in project.revisions().items()} == {
        2: "done",
        4: "done",
    }
    run(venv / "bin/onsave", "verify", "out")
    run(venv / "bin/onsave", "report", "out", "--html", "curve.html")  # its page and the catalogue are data files
    assert "echo" in Path("curve.html").read_text()
    assert "math_500" in run(venv / "bin/onsave", "catalogue").stdout
