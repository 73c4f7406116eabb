"""The application under test: each transfer moves money and sends a receipt."""

import itertools
import random
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import IntEnum

import psycopg

import ferryq
from tests.support import databases

GROUP = 50
"""How many transfers a sender sends in one style."""
PRIORITIES = 3
STYLES = {"many": 12, "named": 4, "joined": 3, "singly": 1}
CYCLE = 25_013
REJECTED, FAILS_ONCE, FAILS_ALWAYS = 1111, 2222, 3333
"""Which transfers of each cycle meet with that fate."""
OUTAGES = (ferryq.Unavailable, ferryq.CommitUnknown, psycopg.OperationalError)


class Status(IntEnum):
    UNSENT = 0
    IN_DOUBT = 1
    """The send began and never returned, so it may take effect once or not at all."""
    ACCEPTED = 2
    WITHDRAWN = 3
    """The send was cancelled or rolled back."""
    INTERRUPTED = 4
    """The message was seen to be running, and was then cancelled."""


@dataclass(frozen=True)
class Settings:
    database: str
    broker: str | None = None
    messages: int = 5000
    """How many transfers must be accepted. Their receipts are as many messages again."""
    kills: int = 20
    """How many must land in mid-work. Some more land on processes that are starting."""
    freezes: int = 0
    seed: int = 1
    lease: float = 1.0
    senders: int = 2
    workers: int = 2
    extend_app: Callable[[ferryq.App], None] | None = None
    """Called with each worker's app before it runs."""
    mixed: bool = False
    """Whether the mixture's jobs run beside the ledger, one for every five transfers."""
    pauses: int = 0
    """How many times one of the mixture's queues is paused."""
    calm_messages: int = 0
    """How many more transfers follow the last fault, while the processes' memory is watched."""
    most_growth: float = 4
    """The MiB that a process may gain in every quarter of that stretch, its warm-up included."""
    stall_timeout: float = 45
    """For how many seconds a queue may stand still."""

    @property
    def accounts(self):
        """Enough that batches seldom deadlock, which would leave less to interrupt."""
        return min(10 * self.messages, 1_000_000)

    def transfer(self, number):
        """Its source, target and amount, which the audit can work out again."""
        noise = zlib.crc32(f"{self.seed} {number}".encode())
        source = noise % self.accounts
        return source, (source + 1 + (noise >> 20) % 97) % self.accounts, 1 + number % 1000

    def style(self, group):
        return random.Random(f"{self.seed} {group}").choices([*STYLES], STYLES.values())[0]


def must_fail(number):
    return number % CYCLE in (REJECTED, FAILS_ALWAYS)


def _fail_if_fated(message):
    place = message.body[0] % CYCLE
    if place == REJECTED:
        raise ferryq.Reject("the transfer looks fraudulent")
    if place == FAILS_ALWAYS or (place == FAILS_ONCE and message.attempt == 1):
        raise RuntimeError("the transfer failed")


def _movement(number, source, target, amount):
    return source, -amount, amount, source, target


def create_tables(settings):
    # No unique keys on what handlers insert: a repeat must show, not be stopped.
    for statement in (
        "create table accounts (id integer primary key, balance bigint not null)",
        "create table entries (number integer not null)",
        "create table receipts (number integer not null)",
        "create table joined_groups (first integer not null)",
        "with recursive ids (id) as (select 0 union all select id + 1 from ids "
        f"where id < {settings.accounts - 1}) insert into accounts select id, 0 from ids",
    ):
        databases.execute(settings.database, statement)


def open_queues(settings):
    app = ferryq.App(settings.database, broker=settings.broker)
    options = {"lease": settings.lease, "attempts": 4, "retry_delay": 0.05}
    return app, app.queue("transfers", **options), app.queue("receipts", **options)


def worker_app(settings, activity):
    """The app with its handlers. `activity` counts their calls."""
    app, transfers, receipts = open_queues(settings)
    move, enter, file = (
        databases.with_placeholders(settings.database, statement)
        for statement in (
            "update accounts set balance = balance + case id when ? then ? else ? end "
            "where id in (?, ?)",
            "insert into entries values (?)",
            "insert into receipts values (?)",
        )
    )

    @transfers.transacted(concurrent=True)
    def transfer(message, tx):
        activity.value += 1
        tx.execute(move, _movement(*message.body))
        tx.execute(enter, message.body[:1])
        receipts.send(message.body[0])
        _fail_if_fated(message)  # Last, so that there is something to undo.

    @transfers.transacted_many("bulk", concurrent=True)
    def transfer_in_bulk(messages, tx):
        activity.value += 1
        tx.cursor().executemany(move, [_movement(*message.body) for message in messages])
        tx.cursor().executemany(enter, [message.body[:1] for message in messages])
        receipts.send_many(message.body[0] for message in messages)
        for message in messages:
            _fail_if_fated(message)

    @receipts.transacted_many()
    def file_receipts(messages, tx):
        activity.value += 1
        tx.cursor().executemany(file, [[message.body] for message in messages])

    return app


def send(settings, activity, sender_number, statuses, released):
    """A sender process. It carries on from wherever the last one of its number was killed."""
    app, transfers, _ = open_queues(settings)
    statuses = memoryview(statuses).cast("B")
    join = databases.with_placeholders(settings.database, "insert into joined_groups values (?)")

    def body(number):
        return [number, *settings.transfer(number)]

    def many(numbers):
        transfers.send_many(
            map(body, numbers), kind="bulk", priority=numbers[0] // GROUP % PRIORITIES
        )

    def named(numbers):
        transfers.send_many(ferryq.Outgoing(body(n), id=f"transfer-{n}") for n in numbers)

    def joined(numbers):
        with app.transaction() as tx:
            tx.execute(join, [numbers[0]])
            for number in numbers:
                transfers.send(body(number), tx=tx)

    def singly(numbers):
        transfers.send(body(numbers[0]), delay=numbers[0] % 2 * 0.05)

    def attempt(how, numbers):
        place = slice(numbers.start, numbers.stop)
        statuses[place] = bytes([Status.IN_DOUBT]) * len(numbers)
        activity.value += 1
        with suppress(*OUTAGES):
            how(numbers)
            statuses[place] = bytes([Status.ACCEPTED]) * len(numbers)

    with closing(app):
        for group in itertools.count(sender_number, settings.senders):
            numbers = range(group * GROUP, (group + 1) * GROUP)
            while group >= released.value:
                time.sleep(0.002)
            if statuses[numbers[-1]] == Status.ACCEPTED:
                continue
            match settings.style(group):
                case "named":  # Ids make it safe to send again whatever is in doubt.
                    while statuses[numbers[-1]] != Status.ACCEPTED:
                        attempt(named, numbers)
                case "singly":
                    for number in numbers:
                        if statuses[number] == Status.UNSENT:
                            attempt(singly, range(number, number + 1))
                case style if statuses[numbers[0]] == Status.UNSENT:
                    attempt({"many": many, "joined": joined}[style], numbers)
