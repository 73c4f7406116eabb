"""Making commands of functions, so that the options which several share are declared once."""

from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter, Signature, signature
from typing import Any, NamedTuple, get_args

import typer

Function = Callable[..., Any]

LAST_IN_HELP = ("database", "config", "broker", "as_json")


class Depends(NamedTuple):
    """Marks a parameter, as in `Annotated[App, Depends(open_app)]`.

    The command takes that function's parameters in its place, and is given what it returns.
    """

    on: Function


def group(commands: Mapping[str, Function | typer.Typer], **options: Any) -> typer.Typer:
    """Gather commands and groups under their names. The options are those of a `Typer`."""
    program = typer.Typer(**options)
    for name, command in commands.items():
        if isinstance(command, typer.Typer):
            program.add_typer(command, name=name)
        else:
            program.command(name, help=command.__doc__)(_with_dependencies(command))
    return program


def _with_dependencies(command: Function) -> Function:
    def run(**given: Any) -> Any:
        return _call(command, given)

    parameters = sorted(_parameters(command), key=lambda it: it.name in LAST_IN_HELP)
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run


def _parameters(function: Function) -> Iterator[Parameter]:
    for parameter in signature(function).parameters.values():
        if dependency := _dependency(parameter):
            yield from _parameters(dependency)
        else:
            yield parameter.replace(kind=Parameter.KEYWORD_ONLY)


def _call(function: Function, given: dict[str, Any]) -> Any:
    arguments = {}
    for name, parameter in signature(function).parameters.items():
        dependency = _dependency(parameter)
        arguments[name] = _call(dependency, given) if dependency else given[name]
    return function(**arguments)


def _dependency(parameter: Parameter) -> Function | None:
    return next((it.on for it in get_args(parameter.annotation) if isinstance(it, Depends)), None)
