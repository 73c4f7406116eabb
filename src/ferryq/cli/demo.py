"""`ferryq demo`: a shop's orders through a real queue, with every figure measured as it runs."""

import os
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, sleep, time
from typing import Annotated, Any

import typer

from ferryq import App, ConfigError, FerryqError, Message, Outgoing, Queue
from ferryq.cli.common import JsonOption, create_app
from ferryq.cli.dashboard import listen
from ferryq.cli.live_demo import live_traffic
from ferryq.cli.scratch import (
    clean_up_on_sigterm,
    hide_failed_messages,
    scratch_queue,
    uninterrupted,
    unique_name,
)
from ferryq.cli.terminal import print_json, print_table, say
from ferryq.model.priority import band
from ferryq.monitoring.wording import counted

BACKLOG = 20_000
MOST_URGENT = 20
URGENT_EVERY = 0.01
BATCH = 100
TIMED_ORDERS = {BATCH: 10_000, 1: 500}
POISON = {"number": 0, "cents": "a lot"}
TIMEOUT = 120.0


@dataclass
class Wait:
    orders: int
    median_ms: float
    longest_ms: float


@dataclass
class Rush:
    waits: dict[str, Wait]
    handled: int
    commits: int
    dead_letters: list[str | None]


@dataclass
class Totals:
    orders: int = 0
    cents: int = 0

    def __str__(self) -> str:
        return f"{self.orders:,} orders worth {self.cents / 100:,.2f}"


class Shop:
    """Sends orders, and writes each to a ledger table from a transacted handler."""

    def __init__(self, app: App, ledger: str) -> None:
        self.sent = Totals()
        self.app, self._ledger = app, ledger
        marks = "?, ?" if app.store.database.dialect == "sqlite" else "%s, %s"
        self.insert = f"insert into {ledger} values ({marks})"
        self._started: dict[int, tuple[int, float]] = {}
        """The priority of each order, and when its handler last ran."""

    def rush(self) -> Rush:
        """A backlog with a poison message in it, and urgent orders that arrive meanwhile."""
        with self._queue(BATCH) as orders:
            backlog = [self._order("low" if n % 2 else "normal") for n in range(BACKLOG)]
            backlog.insert(BACKLOG * 9 // 10, Outgoing(POISON, priority="low"))
            orders.send_many(backlog)
            ready_at = dict.fromkeys(range(1, self.sent.orders + 1), time())
            give_up_at = monotonic() + TIMEOUT
            with uninterrupted() as signals, self.app.worker() as worker:
                report = worker.report
                while not signals and report.handled + report.dead <= self.sent.orders:
                    if monotonic() > give_up_at:
                        raise FerryqError("the orders are not being handled; check the database")
                    if 0 < len(self._started) < BACKLOG and len(ready_at) < BACKLOG + MOST_URGENT:
                        order = self._order("high")
                        ready_at[self.sent.orders] = time()
                        orders.send(order.body, **order.options)
                    sleep(URGENT_EVERY)
            reasons = [letter.reason for letter in orders.dead_letters()]
        return Rush(self._waits(ready_at), report.handled, report.commits, reasons)

    def rate(self, batch: int) -> float:
        """Orders a second, with nothing else going on."""
        with self._queue(batch) as orders:
            orders.send_many(self._order("normal") for _ in range(TIMED_ORDERS[batch]))
            began = monotonic()
            return self.app.drain().handled / (monotonic() - began)

    def recorded(self) -> Totals:
        with self.app.transaction() as tx:
            return Totals(
                *tx.execute(f"select count(*), sum(cents) from {self._ledger}").fetchone()
            )

    @contextmanager
    def _queue(self, batch: int) -> Iterator[Queue]:
        with scratch_queue(self.app, unique_name("demo"), attempts=2, retry_delay=0) as orders:
            orders.transacted(batch=batch)(self._record)
            yield orders

    def _record(self, message: Message[Any], tx: Any) -> None:
        number, cents = message.body["number"], int(message.body["cents"])
        self._started[number] = message.priority, time()
        tx.execute(self.insert, [number, cents])

    def _order(self, priority: str) -> Outgoing:
        self.sent.orders += 1
        cents = 100 + self.sent.orders * 37 % 9900
        self.sent.cents += cents
        return Outgoing({"number": self.sent.orders, "cents": cents}, priority=priority)

    def _waits(self, ready_at: dict[int, float]) -> dict[str, Wait]:
        waits: dict[str, list[float]] = {"high": [], "normal": [], "low": []}
        for number, (priority, started_at) in self._started.items():
            waits[band(priority)].append(1000 * (started_at - ready_at[number]))
        return {name: Wait(len(ms), median(ms), max(ms)) for name, ms in waits.items() if ms}


def demo(
    database: Annotated[
        str | None,
        typer.Option(
            "--database",
            "-d",
            metavar="PATH|URL",
            help="Run here, in a table and queues that are then removed, not in a scratch file.",
        ),
    ] = None,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Open the dashboard on live traffic, until Ctrl-C.")
    ] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The dashboard's port. 0 takes any that is free.")
    ] = 0,
    as_json: JsonOption = False,
) -> None:
    """See priorities and batching at work, in a few seconds."""
    clean_up_on_sigterm()
    hide_failed_messages()
    if dashboard:
        _show_dashboard(database, port, as_json)
        return
    with _shop(database) as shop:
        if not as_json:
            say(
                f"Handling a backlog of {BACKLOG:,} orders and one poison message on "
                f"{'that database' if database else 'a scratch SQLite file'},",
                "while urgent orders keep arriving.",
            )
        rush = shop.rush()
        rates = {batch: shop.rate(batch) for batch in TIMED_ORDERS}
        recorded = shop.recorded()
    if as_json:
        print_json(vars(rush) | {"rate_by_batch": rates, "sent": shop.sent, "ledger": recorded})
    else:
        _print(rush, rates)
    if recorded != shop.sent:
        raise FerryqError(f"the ledger does not add up: it has {recorded}, not {shop.sent}")
    if not as_json:
        say(f"The ledger adds up: {recorded}, as sent.")


def _show_dashboard(database: str | None, port: int, as_json: bool) -> None:
    from ferryq.dashboard import access, create, serving

    if as_json:
        raise ConfigError("--dashboard has no figures to print; leave out --json")
    prefix = f"{unique_name('demo')}_" if database else ""
    with (
        listen("127.0.0.1", port, loopback_only=True) as listener,
        _shop(database) as shop,
        live_traffic(shop.app, prefix, shop.insert),
    ):
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        print(f"The dashboard is at {address}", flush=True)
        print("It shows a made-up shop's orders and mail. Press Ctrl-C to stop.", flush=True)
        if sys.stdout.isatty():
            # A browser that runs in the terminal would otherwise wait for a page that never comes.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        serving.run(create(shop.app, auth=access.from_this_machine), listener)


@contextmanager
def _shop(database: str | None) -> Iterator[Shop]:
    # The settings of a real app in this directory or environment must not apply.
    os.environ.pop("FERRYQ_BROKER", None)
    with ExitStack() as stack:
        if database is None:
            database = f"{stack.enter_context(TemporaryDirectory(prefix='ferryq-'))}/demo.db"
        app = stack.enter_context(closing(create_app(database, Path(os.devnull))))
        ledger = unique_name("demo")
        with app.transaction() as tx:
            tx.execute(f"create table {ledger} (number integer, cents integer)")
        try:
            yield Shop(app, ledger)
        finally:
            with uninterrupted(), app.transaction() as tx:
                tx.execute(f"drop table {ledger}")


def _print(rush: Rush, rates: dict[int, float]) -> None:
    say("")
    print_table(
        ["priority", "orders", "median wait (ms)", "longest wait (ms)"],
        ([name, *vars(wait).values()] for name, wait in rush.waits.items()),
    )
    say(
        "",
        f"{rush.handled:,} orders took {rush.commits:,} commits: "
        f"{rush.handled / rush.commits:.0f} messages per commit.",
        f"{counted(len(rush.dead_letters), 'dead letter')}, the poison message:",
        *(f"  {reason}" for reason in rush.dead_letters),
        "",
        f"With batching (batch={BATCH}): {rates[BATCH]:>9,.0f} messages a second",
        f"Without batching (batch=1): {rates[1]:>8,.0f} messages a second",
        f"Batching is {rates[BATCH] / rates[1]:.1f} times as fast here.",
        "",
    )
