"""`ferryq dead`: the messages that were given up on."""

from typing import Annotated

import typer

from ferryq.cli.commands import Depends, group
from ferryq.cli.common import ExistingApp, ExistingQueue, JsonOption, QueueArgument, existing_queue
from ferryq.cli.letters import LimitOption, as_data, print_causes, print_letter, print_letters
from ferryq.cli.terminal import complain, print_json, say
from ferryq.errors import ConfigError
from ferryq.model.causes import DeadOptions
from ferryq.model.letters import KEY, Letter
from ferryq.monitoring.wording import counted
from ferryq.queue import Queue

CAUSES_UNDER_A_LIST = 10

IdsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="ID...", help="As `ferryq dead list` shows them.")
]
AllOption = Annotated[bool, typer.Option("--all", help="Every dead letter of the queue.")]


def _filter(
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Text that the reason contains.")
    ] = None,
    cause: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A cause, exactly as it is shown.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option("--kind", metavar="KIND", help="Only messages of this kind.")
    ] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this tenant's messages.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Died since, as in 2h or '2027-01-31 09:00'.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Died no later than this.")
    ] = None,
) -> DeadOptions:
    return DeadOptions(
        reason=reason, cause=cause, kind=kind, tenant=tenant, since=since, until=until
    )


Filter = Annotated[DeadOptions, Depends(_filter)]


def list_letters(
    queue: ExistingQueue,
    matching: Filter,
    limit: LimitOption = 100,
    after: Annotated[
        str | None, typer.Option(metavar="KEY", help="Go on from where another list ended.")
    ] = None,
    oldest_first: Annotated[bool, typer.Option("--oldest-first", help="Reverse it.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List dead letters, the newest first, and then their largest causes."""
    newest_first = not oldest_first
    letters = list(queue.browse_dead(limit, newest_first=newest_first, after=after, **matching))
    if as_json:
        print_json([*map(as_data, letters)])
    elif letters:
        print_letters(letters)
        say("")
        print_causes(queue.dead_causes(CAUSES_UNDER_A_LIST, **matching))
    else:
        _say_none(queue, matching)
    last = letters[-1] if len(letters) >= limit else None
    if last and any(queue.browse_dead(1, newest_first=newest_first, after=last, **matching)):
        complain(f"there are more than these {len(letters):,}; add --after {last.key} to go on")


def causes(
    queue: ExistingQueue,
    matching: Filter,
    limit: LimitOption = 100,
    as_json: JsonOption = False,
) -> None:
    """Group dead letters by cause, the largest first, with the times of the first and last."""
    groups = queue.dead_causes(limit + 1, **matching)
    if as_json:
        print_json(groups[:limit])
    elif groups:
        print_causes(groups[:limit])
    else:
        _say_none(queue, matching)
    if groups[limit:]:
        complain(f"there are more causes than these {limit:,}; raise --limit to see them")


def show(
    queue: ExistingQueue,
    id: Annotated[str, typer.Argument(metavar="ID", help="As `ferryq dead list` shows it.")],
    as_json: JsonOption = False,
) -> None:
    """Show one dead letter in full, with its traceback."""
    letter, *older = _named(queue, id)
    if as_json:
        print_json(as_data(letter))
    else:
        print_letter(letter)
    if older:
        complain(f"this is the newest with that id; the others' keys are {_keys(older)}")


def retry(
    app: ExistingApp,
    name: QueueArgument,
    matching: Filter,
    ids: IdsArgument = None,
    everything: AllOption = False,
    as_json: JsonOption = False,
) -> None:
    """Give dead letters a fresh set of attempts: those named, those that match, or --all."""
    _require_choice("retry", ids, everything, matching)
    queue = existing_queue(app, name)
    letters = [_only(queue, id) for id in ids] if ids else None
    _report("retried", queue.retry_dead(letters, **matching), as_json)


def purge(
    app: ExistingApp,
    name: QueueArgument,
    matching: Filter,
    ids: IdsArgument = None,
    everything: AllOption = False,
    as_json: JsonOption = False,
) -> None:
    """Delete dead letters for good: those named, those that match, or --all."""
    _require_choice("delete", ids, everything, matching)
    queue = existing_queue(app, name)
    letters = [_alone(queue, id) for id in ids] if ids else None
    _report("purged", queue.purge_dead(letters, **matching), as_json)


dead = group(
    {"list": list_letters, "causes": causes, "show": show, "retry": retry, "purge": purge},
    help="List, group, show, retry or purge dead letters.",
)


def _is_set(matching: DeadOptions) -> bool:
    return any(value is not None for value in matching.values())


def _say_none(queue: Queue, matching: DeadOptions) -> None:
    say(f"{queue.name} has no dead letters{' that match' if _is_set(matching) else ''}.")


def _require_choice(verb: str, ids: list[str] | None, everything: bool, by: DeadOptions) -> None:
    if ids and everything:
        raise ConfigError("give ids or --all, not both")
    if not (ids or everything or _is_set(by)):
        raise ConfigError(
            f"name the dead letters to {verb}, give a filter such as --reason, "
            f"or say --all to {verb} every one"
        )


def _named(queue: Queue, name: str) -> list[Letter]:
    """Give the dead letters with this id, the newest first, or else the one with this key."""
    letters = [letter for letter in queue.find_all(name) if letter.state == "dead"]
    if not letters and KEY.fullmatch(name):
        letters = queue.app.store.queue(queue.name).dead_letters.with_key(name)[:1]
    if not letters:
        raise ConfigError(f"{queue.name} has no dead letter {name!r:.60}; see `ferryq dead list`")
    return letters


def _only(queue: Queue, name: str) -> Letter:
    letters = _named(queue, name)
    if letters[1:]:
        raise ConfigError(
            f"{len(letters):,} dead letters have the id {name!r:.60}; "
            f"name those that you mean by their keys, newest first: {_keys(letters)}"
        )
    return letters[0]


def _alone(queue: Queue, name: str) -> Letter:
    letter = _only(queue, name)
    if letter.session and letter.id == name:
        raise ConfigError(
            f"{name!r:.60} is part of the session {letter.session!r:.60}, which can only be "
            f"deleted whole; to do so, name it by its key {letter.key}"
        )
    return letter


def _keys(letters: list[Letter]) -> str:
    return " ".join(letter.key for letter in letters)


def _report(verb: str, count: int, as_json: bool) -> None:
    if as_json:
        print_json({verb: count})
    elif count:
        say(f"{verb.capitalize()} {counted(count, 'dead letter')}.")
    else:
        say(f"Nothing was {verb}, as no dead letter matches.")
