"""`ferryq stats`: what each queue holds right now."""

from functools import partial
from typing import Annotated, Any

import typer

from ferryq.app import App
from ferryq.cli.common import ExistingApp, JsonOption, existing_queue
from ferryq.cli.terminal import print_json, print_table, say
from ferryq.insight import Overview, QueueView, queue_names
from ferryq.model.priority import describe
from ferryq.model.stats import STATES, Counts, Stats
from ferryq.monitoring import wording
from ferryq.monitoring.deadline import read_within
from ferryq.monitoring.present import overview_of


def stats(
    app: ExistingApp,
    queue: Annotated[
        str | None, typer.Argument(metavar="QUEUE", help="By default, every queue.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Count messages by priority, and show what is paused, blocked or in trouble."""
    found, overview = read_within(app, partial(_read, app, queue))
    if as_json:
        data = {view.name: _data(found[view.name], view) for view in overview.queues}
        print_json(data if queue is None else data[queue])
    elif found:
        _print(found, overview)
    else:
        say("There are no queues yet. Start one with `ferryq send QUEUE FILE`.")


def _read(app: App, queue: str | None) -> tuple[dict[str, Stats], Overview]:
    """One census serves them all, where each queue's own would sample a large table again."""
    names = queue_names(app) if queue is None else [existing_queue(app, queue).name]
    with app.store.monitor() as monitor:
        found = monitor.stats(names, blocked_keys=True)
        return found, overview_of(monitor, found)


def _data(found: Stats, view: QueueView) -> dict[str, Any]:
    return vars(found) | {
        "by_priority": dict(found.by_priority),
        "paused": sorted(found.paused),
        "blocked_keys": [key._asdict() for key in found.blocked_keys],
        "status": view.status,
        "needs_attention": [
            {"priority": it.priority, "reason": it.reason, "explanation": it.explanation}
            for it in view.priorities
            if it.reason
        ],
    }


def _cells(counts: Counts) -> list[float | None]:
    return [*(getattr(counts, state) for state in STATES), counts.oldest_age]


def _print(found: dict[str, Stats], overview: Overview) -> None:
    rows, notes = [], wording.explanations(overview)
    for name, each in found.items():
        rows.append([name, "all", *_cells(each)])
        for level, counts in each.by_priority.items():
            rows.append(["", wording.priority(level), *_cells(counts)])
        if each.estimated:
            notes.append(f"{name} is too long to count, so its large figures are estimates.")
        if each.paused:
            notes.append(f"{name} is paused for {describe(each.paused)}.")
        for key, waiting, why in each.blocked_keys:
            notes.append(f"{name} has {waiting:,} waiting on the order key {key!r}: {why}.")
    print_table(["queue", "priority", *STATES, "oldest (s)"], rows)
    if notes:
        say("", *notes)
