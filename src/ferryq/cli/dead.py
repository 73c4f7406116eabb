"""`ferryq dead`: the messages that were given up on."""

from typing import Annotated, Any

import typer

from ferryq.cli.common import (
    BrokerOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    QueueArgument,
    existing_queue,
    open_app,
)
from ferryq.cli.letters import LimitOption, as_data, print_causes, print_letter, print_letters
from ferryq.cli.terminal import complain, print_json, say
from ferryq.errors import ConfigError
from ferryq.model.causes import DeadOptions
from ferryq.model.letters import KEY, Letter
from ferryq.monitoring.wording import counted
from ferryq.queue import Queue

CAUSES_UNDER_A_LIST = 10

dead = typer.Typer(help="List, group, show, retry or purge dead letters.")


def _filter_option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


IdsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="ID...", help="As `ferryq dead list` shows them.")
]
AllOption = Annotated[bool, typer.Option("--all", help="Every dead letter of the queue.")]
Reason = Annotated[str | None, _filter_option("--reason", "TEXT", "Text that the reason contains.")]
Cause = Annotated[str | None, _filter_option("--cause", "TEXT", "A cause, exactly as it is shown.")]
Kind = Annotated[str | None, _filter_option("--kind", "KIND", "Only messages of this kind.")]
Tenant = Annotated[str | None, _filter_option("--tenant", "NAME", "Only this tenant's messages.")]
Since = Annotated[
    str | None, _filter_option("--since", "TIME", "Died since, as in 2h or '2027-01-31 09:00'.")
]
Until = Annotated[str | None, _filter_option("--until", "TIME", "Died no later than this.")]


@dead.command("list")
def list_letters(
    queue: QueueArgument,
    reason: Reason = None,
    cause: Cause = None,
    kind: Kind = None,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    limit: LimitOption = 100,
    after: Annotated[
        str | None, typer.Option(metavar="KEY", help="Go on from where another list ended.")
    ] = None,
    oldest_first: Annotated[bool, typer.Option("--oldest-first", help="Reverse it.")] = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """List dead letters, the newest first, and then their largest causes."""
    found = existing_queue(open_app(database, config, broker), queue)
    matching = _filter(reason, cause, kind, tenant, since, until)
    newest_first = not oldest_first
    letters = list(found.browse_dead(limit, newest_first=newest_first, after=after, **matching))
    if as_json:
        print_json([*map(as_data, letters)])
    elif letters:
        print_letters(letters)
        say("")
        print_causes(found.dead_causes(CAUSES_UNDER_A_LIST, **matching))
    else:
        _say_none(found, matching)
    last = letters[-1] if len(letters) >= limit else None
    if last and any(found.browse_dead(1, newest_first=newest_first, after=last, **matching)):
        complain(f"there are more than these {len(letters):,}; add --after {last.key} to go on")


@dead.command()
def causes(
    queue: QueueArgument,
    reason: Reason = None,
    kind: Kind = None,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    limit: LimitOption = 100,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Group dead letters by cause, the largest first, with the times of the first and last."""
    found = existing_queue(open_app(database, config, broker), queue)
    matching = _filter(reason, None, kind, tenant, since, until)
    groups = found.dead_causes(limit + 1, **matching)
    if as_json:
        print_json(groups[:limit])
    elif groups:
        print_causes(groups[:limit])
    else:
        _say_none(found, matching)
    if groups[limit:]:
        complain(f"there are more causes than these {limit:,}; raise --limit to see them")


@dead.command()
def show(
    queue: QueueArgument,
    id: Annotated[str, typer.Argument(metavar="ID", help="As `ferryq dead list` shows it.")],
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show one dead letter in full, with its traceback."""
    letter, *older = _named(existing_queue(open_app(database, config, broker), queue), id)
    if as_json:
        print_json(as_data(letter))
    else:
        print_letter(letter)
    if older:
        complain(f"this is the newest with that id; the others' keys are {_keys(older)}")


@dead.command()
def retry(
    queue: QueueArgument,
    ids: IdsArgument = None,
    everything: AllOption = False,
    reason: Reason = None,
    cause: Cause = None,
    kind: Kind = None,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give dead letters a fresh set of attempts: those named, those that match, or --all."""
    matching = _filter(reason, cause, kind, tenant, since, until)
    _require_choice("retry", ids, everything, matching)
    found = existing_queue(open_app(database, config, broker), queue)
    letters = [_only(found, id) for id in ids] if ids else None
    _report("retried", found.retry_dead(letters, **matching), as_json)


@dead.command()
def purge(
    queue: QueueArgument,
    ids: IdsArgument = None,
    everything: AllOption = False,
    reason: Reason = None,
    cause: Cause = None,
    kind: Kind = None,
    tenant: Tenant = None,
    since: Since = None,
    until: Until = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete dead letters for good: those named, those that match, or --all."""
    matching = _filter(reason, cause, kind, tenant, since, until)
    _require_choice("delete", ids, everything, matching)
    found = existing_queue(open_app(database, config, broker), queue)
    letters = [_alone(found, id) for id in ids] if ids else None
    _report("purged", found.purge_dead(letters, **matching), as_json)


def _filter(*values: str | None) -> DeadOptions:
    reason, cause, kind, tenant, since, until = values
    return DeadOptions(
        reason=reason, cause=cause, kind=kind, tenant=tenant, since=since, until=until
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
