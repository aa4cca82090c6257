"""Fixtures that any test may ask for."""

import pytest


@pytest.fixture
def cli(capsys):
    """Run an `onsave` command in this process: `status, out, err = cli("status", folder)`."""
    from onsave.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code or 0, *capsys.readouterr())

    return run
