"""The table of commands, and how each of them ends: quietly, or with one line."""

import gc
import io
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from keyword import iskeyword
from typing import Annotated, Any, NoReturn

import typer

from ferryq.cli.commands import group
from ferryq.cli.exits import discard_output, leave
from ferryq.cli.terminal import complain, explain

# Each is a function of its own name, or a group of subcommands, in this module of the package.
COMMANDS = {
    "demo": "demo",
    "send": "send",
    "worker": "worker",
    "stats": "stats",
    "peek": "messages",
    "find": "messages",
    "job": "messages",
    "cancel": "messages",
    "dead": "dead",
    "pause": "controls",
    "resume": "controls",
    "subscriptions": "subscriptions",
    "export": "moving",
    "import": "moving",
    "migrate": "preparing",
    "provision": "preparing",
    "top": "top",
    "dashboard": "dashboard",
    "tune": "tune",
}
FAILED, INTERRUPTED, PIPE_CLOSED = 1, 130, 141


def main() -> NoReturn:
    """Run the command that the arguments name, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(sys.argv[1:] or ["--help"])
        print(end="", flush=True)  # This also works if standard output is closed.
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        discard_output(sys.stdout)
        status = PIPE_CLOSED
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "ferryq"
        problem = error.format_message()
        stop = "" if problem.endswith((".", "?", ")")) else "."
        complain(f"{problem}{stop} See `{command} --help`.")
        status = error.exit_code
    except Exception as error:
        if os.environ.get("FERRYQ_DEBUG"):
            raise
        complain(explain(error))
        status = FAILED
    leave(status)


def _run(arguments: list[str]) -> int:
    # Only the command that is asked for is imported, so that each starts quickly.
    names = arguments[:1] if arguments[0] in COMMANDS else COMMANDS
    gc.disable()
    command = typer.main.get_command(_program(names))
    gc.freeze()  # What is loaded so far lasts until the exit, so searching it is wasted time.
    gc.enable()
    try:
        return int(command(arguments, prog_name="ferryq", standalone_mode=False) or 0)
    except SystemExit as end:
        if isinstance(end.__context__, BrokenPipeError):  # Typer turns this into status 1.
            raise end.__context__ from None
        raise


def _program(names: Iterable[str]) -> typer.Typer:
    return group(
        {name: _imported(name) for name in names},
        callback=_ferryq,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _imported(name: str) -> Any:
    module = import_module(f"ferryq.cli.{COMMANDS[name]}")
    return getattr(module, f"{name}_" if iskeyword(name) else name)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ferryq {version('ferryq')}")
        raise typer.Exit


def _ferryq(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A durable priority queue that handles many messages in one database transaction.

    Start with `ferryq demo`. Each command has its own --help.
    """
