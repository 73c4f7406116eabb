"""`ferryq provision`: create on the broker what an app declares."""

from ferryq.cli.common import (
    AppArgument,
    BrokerOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    load_app,
)
from ferryq.cli.terminal import print_json, say


def provision(
    target: AppArgument,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create the app's queues, topics and subscriptions on its broker. Safe to repeat."""
    app = load_app(target, database, config, broker)
    entities = app.provision()
    app.close()
    if as_json:
        print_json(entities)
    else:
        say(*[f"{entity} is ready" for entity in entities] or [f"{target} declares no queue"])
