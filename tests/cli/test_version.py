import platform
import subprocess
import sys
import tomllib
from importlib.metadata import version

from packaging.requirements import Requirement

from tests.support.recipes import ROOT


def test_it_prints_our_version_and_those_installed_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "onsave", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    printed = dict(line.split() for line in done.stdout.splitlines())

    assert next(iter(printed)) == "onsave"
    assert printed.pop("python") == platform.python_version()
    assert {"torch", "transformers", "accelerate", "huggingface_hub"} < printed.keys()
    assert printed == {name: version(name) for name in printed}
    assert not {"torch", "transformers"} & set(done.stderr.split())


def test_the_pre_releases_of_torch_in_nvidias_containers_are_accepted():
    required = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (torch,) = (each.specifier for each in required if each.name == "torch")

    assert "2.6.0a0+df5bbc09d1.nv24.12" in torch and "2.13.0a0+1234abc.nv26.6" in torch
