"""`ferryq tune`: measure batch sizes with the real handler, and print the setting to use."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from ferryq.cli.common import JsonOption, UsersApp
from ferryq.cli.files import PropertyFieldOption, Reader
from ferryq.cli.records.outgoing import Messages
from ferryq.cli.scratch import clean_up_on_sigterm, hide_failed_messages
from ferryq.cli.terminal import complain, console, print_json, print_table, say
from ferryq.cli.tuning import plots
from ferryq.cli.tuning.scratch_database import ScratchDatabase
from ferryq.cli.tuning.trials import Result, Setting, Trials, recommended
from ferryq.errors import ConfigError
from ferryq.model.limits import LARGEST_BATCH
from ferryq.model.settings import unknown
from ferryq.runtime.planning import worker_plan
from ferryq.worker.handlers import Handler
from ferryq.worker.plans import WorkerPlan

BATCHES = (1, 5, 10, 20, 50, 100, 200, 500, 1000)
CONCURRENCIES = (1, 4, 16)
COLUMNS = ["batch", "concurrency", "messages/s", "per commit", "commit ms", "redone ms", "failed"]


def tune(
    app: UsersApp,
    queue: Annotated[str, typer.Argument(metavar="QUEUE", help="It needs a transacted handler.")],
    sample: Annotated[
        Path, typer.Option(metavar="FILE", help="Typical records, as `ferryq send` reads them.")
    ],
    scratch: Annotated[
        str,
        typer.Option(metavar="PATH|URL", help="A database with a copy of the app's schema."),
    ],
    read: Reader,
    reset: Annotated[
        list[str] | None,
        typer.Option(metavar="SQL", help="Run in the scratch database before each round."),
    ] = None,
    kind: Annotated[
        str | None, typer.Option(metavar="NAME", help="The kind of the sample's messages.")
    ] = None,
    property_field: PropertyFieldOption = None,
    tenant_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field that holds the tenant.")
    ] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, max=LARGEST_BATCH, metavar="N", help="A size to try. Repeatable."),
    ] = None,
    concurrency: Annotated[
        list[int] | None,
        typer.Option(min=1, max=256, metavar="N", help="Batches at once to try. Repeatable."),
    ] = None,
    messages: Annotated[
        int, typer.Option(min=1, max=10**6, metavar="N", help="The most records to use.")
    ] = 5000,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the results as SVG.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Find the best batch size and concurrency for a queue.

    This runs the queue's transacted handlers on the sample many times, and commits their writes.
    So it needs a scratch database, deployed like the real one, and refuses the app's own.
    """
    if plot and not plot.parent.is_dir():
        raise ConfigError(f"there is no directory {plot.parent} for the plot; create it first")
    plan = worker_plan(app.runtime)
    handler = _transacted(plan, queue, kind)
    with sample.open("rb") as stream:
        records = islice(read(stream, name=str(sample)), messages)
        fields = {"tenant": tenant_field} if tenant_field else {}
        items = list(Messages(records, str(sample), fields, property_field or (), {}))
    if not items:
        raise ConfigError(f"{sample} holds no records; give a few thousand typical ones")
    single_writer = app.store.database.single_writer
    settings = _settings(batch, concurrency, len(items), single_writer=single_writer)

    clean_up_on_sigterm()
    hide_failed_messages()
    trials = Trials(handler, items, kind, ScratchDatabase(app, scratch, reset or []).queue)
    results = [*map(trials.measure, _with_progress(settings))]

    chosen = recommended(results)
    lines = [*_toml(chosen, queue, plan)]
    if as_json:
        print_json({"results": results, "recommended": chosen, "toml": "\n".join(lines)})
    else:
        rounded = (replace(each, per_second=round(each.per_second)) for each in results)
        print_table(COLUMNS, map(astuple, rounded))
        say("", "Redone is the handlers' time that one rollback throws away, at worst.")
        say("", *plots.bars(results, chosen))
        say("", "The smallest setting within 10% of the best, for ferryq.toml:", "", *lines)
    if not batch and len(items) < max(BATCHES):
        complain(f"larger batches were skipped; it takes {max(BATCHES):,} records to fill them")
    if plot:
        plot.write_text(plots.svg(results, chosen, queue), "utf-8")


def _transacted(plan: WorkerPlan, name: str, kind: str | None) -> Handler:
    if name not in plan.queues:
        raise unknown("queue with a handler:", name, plan.queues)
    queue = plan.queues[name]
    handler = queue.handlers.get(kind) or queue.handlers.get(None)
    kinds = [each for each, it in queue.handlers.items() if it.rules]
    if not kinds:
        raise ConfigError(f"{name!r} has no transacted handler, so it has no batch size to tune")
    if not handler or not handler.rules:
        advice = f"use --kind with one of {kinds}" if all(kinds) else "leave --kind out"
        raise ConfigError(f"{name!r} has no transacted handler for kind={kind!r}; {advice}")
    return handler


def _settings(
    batches: list[int] | None, concurrencies: list[int] | None, sample: int, *, single_writer: bool
) -> list[Setting]:
    if single_writer and max(concurrencies or [1]) > 1:
        raise ConfigError("SQLite runs one batch at a time; leave --concurrency out")
    settings = [
        Setting(batch, concurrency)
        for concurrency in sorted(set(concurrencies or ([1] if single_writer else CONCURRENCIES)))
        for batch in sorted(set(batches or BATCHES))
        if batch * concurrency <= sample
    ]
    if not settings:
        raise ConfigError(f"{sample:,} records cannot fill those batches; give a larger sample")
    return settings


def _with_progress(settings: list[Setting]) -> Iterable[Setting]:
    from rich.progress import track

    if not sys.stderr.isatty():
        return settings
    return track(settings, "Measuring", console=console(stderr=True), transient=True)


def _toml(chosen: Result, queue: str, plan: WorkerPlan) -> Iterator[str]:
    yield f"[queues.{_key(queue)}]"
    yield f"batch = {chosen.batch}"
    yield f"concurrent = {json.dumps(chosen.concurrency > 1)}"
    if chosen.concurrency > 1:
        for pool in plan.pools:
            if queue in pool.priorities:
                yield ""
                yield f"[pools.{_key(pool.name)}]"
                yield f"concurrency = {chosen.concurrency}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
