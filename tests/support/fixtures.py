"""Fixtures that any test may ask for."""

import subprocess
import sys

import pytest


@pytest.fixture
def cli(capsys):
    """Run an `onsave` command in this process: `status, out, err = cli("status", folder)`."""
    from onsave.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def out(tmp_path):
    """An output folder, with spaces in its path."""
    return tmp_path / "my runs" / "run 1"


@pytest.fixture
def command():
    """Run an `onsave` command in a process of its own, as commands that start threads need: `(status, output)`."""

    def run(*arguments):
        argv = [sys.executable, "-m", "onsave", *map(str, arguments)]
        done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
        print(done.stdout)
        return done.returncode, done.stdout

    return run


@pytest.fixture
def rig(out):
    """Make a run without a Trainer in `out`: `run = rig(**keys)`."""
    from tests.support.rig import Rig

    return lambda **keys: Rig(out, **keys)
