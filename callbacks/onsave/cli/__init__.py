"""The `onsave` command. Each subcommand is the function of its name in the module of its name."""

import sys
from importlib import import_module

import typer

from onsave.base.errors import Exit, OnsaveError, report_error
from onsave.base.logging import logger

_COMMANDS = ("train", "check", "launch", "status", "sync", "verify", "report", "bench", "catalogue", "prune", "export")
_PASS_ARGUMENTS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def _about() -> None:
    """Every checkpoint becomes a verified revision, and every revision gets its benchmark scores."""


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(callback=_about, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    # Only the command that was asked for is imported, which keeps `status` quick.
    for name in arguments[:1] if arguments and arguments[0] in _COMMANDS else _COMMANDS:
        command = getattr(import_module(f"onsave.cli.{name}"), name)
        app.command(context_settings=_PASS_ARGUMENTS_ON if name in ("train", "check") else None)(command)
    try:
        app(arguments, prog_name="onsave")
    except OnsaveError as error:
        sys.exit(report_error(error))
    except OSError as error:
        logger.error(str(error))
        sys.exit(Exit.FAILED)
