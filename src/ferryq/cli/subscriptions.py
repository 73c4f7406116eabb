"""`ferryq subscriptions`: which queues a topic's messages are copied to."""

import json
from typing import Annotated

import typer

from ferryq.app import App
from ferryq.cli.commands import group
from ferryq.cli.common import CreatedApp, ExistingApp, JsonOption
from ferryq.cli.terminal import print_json, print_table, say
from ferryq.errors import ConfigError
from ferryq.model.settings import unknown
from ferryq.monitoring.wording import counted
from ferryq.topic import Filter, Topic

TopicArgument = Annotated[str, typer.Argument(metavar="TOPIC")]


def list_subscriptions(
    app: ExistingApp,
    topic: Annotated[
        str | None, typer.Argument(metavar="TOPIC", help="By default, every topic.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List subscriptions with their filters."""
    topics = map(app.topic, _topic_names(app)) if topic is None else [_existing_topic(app, topic)]
    found = [
        {"topic": each.name, "name": name, "filter": filter}
        for each in topics
        for name, filter in each.subscriptions().items()
    ]
    if as_json:
        print_json(found)
    elif found:
        rows = ([each["topic"], each["name"], _describe(each["filter"])] for each in found)
        print_table(["topic", "name", "filter"], rows)
    else:
        say("There are no subscriptions. Add one with `ferryq subscriptions set TOPIC NAME`.")


def set_subscription(
    app: CreatedApp,
    topic: TopicArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The subscription's name.")],
    filter: Annotated[
        str | None,
        typer.Option(
            "--filter",
            metavar="SQL|JSON",
            help="A SQL condition, or a JSON object of properties that must be equal. "
            "Without it a stored filter stays, and a new subscription takes every message.",
        ),
    ] = None,
) -> None:
    """Add a subscription, or change its filter. The next send follows it."""
    found = app.topic(topic)
    queue = found.subscription(name, _parsed(filter))
    say(f"{queue.name} takes: {_describe(found.subscriptions()[name])}")


def remove(
    app: ExistingApp,
    topic: TopicArgument,
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="Without it, the topic itself, once it has none."),
    ] = None,
    discard: Annotated[
        bool, typer.Option("--discard", help="Also if it holds messages, which are deleted.")
    ] = False,
) -> None:
    """Remove a subscription, or a topic."""
    found = _existing_topic(app, topic)
    if name is None:
        found.remove()
        say(f"Removed the topic {topic}.")
        return
    if name not in (names := found.subscriptions()):
        raise unknown(f"subscription of {topic}:", name, names)
    queue = found.subscription(name)
    counts = queue.stats()
    if (held := counts.ready + counts.delayed + counts.dead) and not discard:
        raise ConfigError(
            f"{queue.name} holds {counted(held, 'message')}; say --discard to delete them too"
        )
    found.unsubscribe(name)
    say(f"Removed {queue.name}.")


subscriptions = group(
    {"list": list_subscriptions, "set": set_subscription, "remove": remove},
    help="List, set or remove the subscriptions of topics.",
)


def _topic_names(app: App) -> list[str]:
    return [name for name, it in app.store.declarations().declared.items() if it.is_topic]


def _existing_topic(app: App, name: str) -> Topic:
    if name not in (names := _topic_names(app)):
        raise unknown("topic", name, names)
    return app.topic(name)


def _parsed(filter: str | None) -> Filter:
    if filter is None or not filter.lstrip().startswith("{"):
        return filter
    try:
        return dict(json.loads(filter))
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f'the filter is not valid JSON ({error}); write it as {{"region": "EU"}}'
        ) from None


def _describe(filter: object) -> str:
    if isinstance(filter, dict):
        return json.dumps(filter, ensure_ascii=False)
    return "every message" if filter is None else str(filter)
